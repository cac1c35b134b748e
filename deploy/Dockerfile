# From the repository's root: docker build -f deploy/Dockerfile -t plantwatch .
FROM python:3.15-slim

# Kernels are compiled for this processor level, so that they run on hosts other than the build host.
# On Arm, or on x86 without AVX2, pass --build-arg CPU=generic.
ARG CPU=x86-64-v3
ENV NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES="" NUMBA_CACHE_DIR=/tmp/kernels PLANTWATCH_WEB__HOST=0.0.0.0

WORKDIR /data
# The demo compiles the kernels.
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir "/source[mqtt,opcua,postgres,registry]" \
    && PLANTWATCH_WEB__HOST=127.0.0.1 plantwatch demo --seconds 30 --db sqlite:////tmp/demo.db \
    && mv /tmp/kernels /opt/kernels && chmod -R a+rX /opt/kernels && rm /tmp/demo.db* \
    && useradd --uid 10001 --no-create-home plantwatch && chown plantwatch /data

USER 10001
EXPOSE 6066
# Numba reads a cache only where it can write, and the root file system may be read-only.
ENTRYPOINT ["sh", "-c", "cp -rn /opt/kernels /tmp/; exec plantwatch \"$@\"", "plantwatch"]
CMD ["run"]
