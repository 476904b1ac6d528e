# One image for routers and workers. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t REGISTRY/kvfabric:0.1.0 .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM $BASE

# The base has the C compiler and Python's headers that the build needs. It overrides torch's
# release of NCCL in a file that only uv reads, so pip would downgrade that.
COPY . /tmp/kvfabric
RUN uv pip install --system --no-cache '/tmp/kvfabric[gpu,otel,redis,s3]' \
    && rm -r /tmp/kvfabric \
    && kvfabric install-ucx --shared

ENTRYPOINT []
CMD ["kvfabric", "--help"]
