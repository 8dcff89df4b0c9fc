# Build from the repository's root:  docker build -f docker/Dockerfile -t batchwire .

# Any Debian-like image with Python 3.11 or later and its venv module.
ARG BASE=docker.io/library/python:3.11-slim

# Holds no wheel. `--build-context wheels=FOLDER` puts your own in its place.
FROM scratch AS wheels
COPY pyproject.toml /

FROM ${BASE} AS dependencies
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_FIND_LINKS=/wheels PATH=/opt/batchwire/bin:$PATH
WORKDIR /src
COPY .ci/constraints.txt .
# The CPU build is gigabytes smaller. Empty means pip's usual index, whose build for Linux has CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=bind,from=wheels,target=/wheels \
    python3 -m venv /opt/batchwire \
    && pip install --no-deps -c constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
ARG EXTRAS=s3
# What your own dataset code imports, such as "pandas scipy".
ARG PACKAGES=""
# With empty packages standing in for the source, so that a change to it leaves this large layer alone.
COPY pyproject.toml .
RUN --mount=type=bind,from=wheels,target=/wheels \
    mkdir -p client/batchwire server/batchwire_server && touch README.md \
    && pip install -c constraints.txt ".[$EXTRAS]" $PACKAGES && pip uninstall -y batchwire

FROM dependencies AS package
COPY README.md .
COPY client client
COPY server server
RUN --mount=type=bind,from=wheels,target=/wheels pip install --no-deps --root /package .

FROM ${BASE}
# Some bases, such as Ubuntu 24.04, have that user already.
RUN (getent passwd 1000 || useradd --uid 1000 --create-home batchwire) && install -d -o 1000 -g 1000 /data /cache
COPY --from=dependencies /opt/batchwire /opt/batchwire
COPY --from=package /package/opt/batchwire /opt/batchwire
COPY docker/*.py docker/*.sh /opt/batchwire/
ENV PATH=/opt/batchwire/bin:$PATH PYTHONUNBUFFERED=1 XDG_CACHE_HOME=/cache BATCHWIRE_HOST=0.0.0.0
USER 1000:1000
WORKDIR /data
EXPOSE 8470
# The long start period is for converting large files. A check that passes ends it.
HEALTHCHECK --interval=5s --timeout=5s --start-period=1h CMD ["python", "/opt/batchwire/healthcheck.py"]
ENTRYPOINT ["batchwire"]
CMD ["serve"]
