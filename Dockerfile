# The base needs Python 3.11 or newer, with venv and pip. EXTRAS is a list such as "cuda,tvm".
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv --without-pip /opt/farcall
WORKDIR /src
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY docker/install.sh /usr/local/bin/install-farcall

# Dependencies come first, so that a change to the source does not install them again.
# The pattern makes the folder wheels/ optional, and __init__.py has the version.
ARG EXTRAS=
COPY pyproject.toml wheel[s] wheels/
COPY vm/farcall_vm/__init__.py vm/farcall_vm/
RUN mv wheels/pyproject.toml . && touch README.md && install-farcall ".${EXTRAS:+[$EXTRAS]}"

COPY README.md ./
COPY protos protos
COPY vm vm
COPY session session
COPY server server
COPY client client
COPY cli cli
RUN install-farcall --no-deps --force-reinstall .

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --home-dir /var/lib/farcall --shell /usr/sbin/nologin farcall \
    && install --directory --owner farcall --group farcall --mode 700 /var/lib/farcall
# ONNX's StringNormalizer asks for this locale. It only changes case, which C.UTF-8 does alike.
RUN cd /usr/lib/locale && { test -e en_US.utf8 || ln -s "$(ls -d C.* | head -n 1)" en_US.utf8; }
COPY --from=build /opt/farcall /opt/farcall
COPY docker/entrypoint.sh /usr/local/bin/farcall
COPY docker/health.py /usr/local/bin/farcall-health
ENV FARCALL_HOST=0.0.0.0 FARCALL_HEALTH_PORT=9089 FARCALL_DIRECT_PORT=9091 \
    FARCALL_STORE=/var/lib/farcall/store
# A number, so that Kubernetes can see that it is not root.
USER 10001:10001
VOLUME /var/lib/farcall
EXPOSE 9090 9091
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["farcall-health"]
ENTRYPOINT ["farcall"]
CMD ["serve"]
