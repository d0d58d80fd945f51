# docker build -t fractalbench .       docs/clusters.md explains the build arguments.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
ARG TORCH=any
ARG TORCH_INDEX=default

LABEL org.opencontainers.image.title="fractalbench" \
      org.opencontainers.image.version="1.1.0"

# Mounted, not copied, so that no layer keeps the source.
RUN --mount=type=bind,target=/source sh /source/containers/install.sh /source "$TORCH" "$TORCH_INDEX"

ENV PATH=/opt/fractalbench/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PYTHONNOUSERSITE=1
CMD ["harness", "--help"]
