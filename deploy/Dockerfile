# One image for routers and workers. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t REGISTRY/kvfabric:0.1.0 .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM $BASE

# The base has the C compiler and Python's headers that the build needs.
COPY . /tmp/kvfabric
RUN python3 -m pip install --no-cache-dir '/tmp/kvfabric[gpu,otel,redis,s3]' \
    && rm -r /tmp/kvfabric \
    && kvfabric install-ucx --shared

ENTRYPOINT []
CMD ["kvfabric", "--help"]
