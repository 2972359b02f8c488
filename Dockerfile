# See docs/deploying.md.
FROM python:3.11-slim AS build
# With commas, as in tabular,onnx.
ARG EXTRAS=""
WORKDIR /checkout
COPY . .
RUN python -m venv --without-pip /opt/inferry \
    && python -m pip --python /opt/inferry install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim
# LightGBM's wheel needs libgomp. Debian keeps only a package's latest version, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --no-log-init --uid 10001 --user-group --create-home --home-dir /var/lib/inferry inferry
COPY --from=build /opt/inferry /opt/inferry
# PIP_PYTHON makes the pip of an image built on this one install beside Inferry.
# The server listens on every address, so it starts only with INFERRY_API_KEY, mutual TLS or --allow-anonymous.
ENV PATH=/opt/inferry/bin:$PATH \
    PIP_PYTHON=/opt/inferry \
    HOME=/var/lib/inferry \
    INFERRY_STATE_DIR=/var/lib/inferry/state \
    INFERRY_HOST=0.0.0.0
# A number, or Kubernetes cannot tell that it is not root.
USER 10001:10001
# Jobs and downloads, which leaves the root filesystem free to be read-only.
VOLUME /var/lib/inferry
EXPOSE 8000 8001
ENTRYPOINT ["inferry"]
CMD ["serve", "/models"]
