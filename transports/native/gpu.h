/* Copying with a GPU, and reaching GPU memory over lanes that cannot. */
#pragma once
#include "core.h"
#include "cuda_driver.h"

/* ---- cuda_driver.c ---- */

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
extern struct cuda_functions { CUDA_FUNCTIONS(DECLARE) } cuda;
#undef DECLARE

bool cuda_load(fault_t *fault);
bool cuda_check(int status, const char *doing, fault_t *fault);

/* ---- gpu_copier.c: one stream of launches of the copy kernel, which all its readers share ---- */

#define MAX_BUFFERS 4096

typedef struct copier copier_t;

/* A launch has at most `blocks` blocks, and copies at most `slice_bytes`, which is up to 1 GiB.
   Call this with the context current. A copier lasts as long as the process. */
copier_t *copier_start(struct CUctx_st *, struct CUfunc_st *kernel, unsigned blocks, uint64_t slice_bytes,
                       fault_t *fault);
/* The kernel must be able to reach `source`, and the memory of each job. */
reader_t *copier_reader(copier_t *copier, const memory_t *source, int lifeline, fault_t *fault);

/* ---- staging_reader.c and staging_server.c: a pipeline through rings of pinned host memory ----

   The reader sends the server requests as in wire.c, each a 32-bit shape and a body. The server
   gathers each into the next slot of its ring, and then answers with one byte. A shape of 0 gathers
   nothing; its answer, like any other, shows that the ring is still this reader's.

   Each body and each answer is a sealed record. A body's nonce has the shape, which is plain. */

#define SLOTS 12
#define SLOT_BYTES (4 * MIB)
#define RING_REQUEST_WORDS (WIRE_WORDS + TAG_BYTES / sizeof(uint64_t))

static inline size_t ring_answer_bytes(const seals_t *seals) { return 1 + tag_bytes(seals); }

/* `lane` reads the server's ring if there is a `gatherer` socket, and else the peer's region. It
   writes into `ring` if there is one, from where `scatterer` copies on, and else into each job's memory. */
reader_t *staging_reader(reader_t *lane, int gatherer, seals_t seals, memory_t *ring, reader_t *scatterer,
                         fault_t *fault);
/* `gatherer` copies from a region of `size` bytes into `ring`. It blocks until the socket ends. */
bool staging_serve(int socket, seals_t seals, reader_t *gatherer, uint64_t size, memory_t *ring, fault_t *fault);
