# The wheel has every kernel set, so the image runs on any processor of the family that built it.
FROM python:3.11-bookworm AS wheel
WORKDIR /src
COPY . .
RUN make wheel

FROM python:3.11-slim-bookworm
RUN --mount=from=wheel,source=/src/dist,target=/wheels \
    pip install --no-cache-dir /wheels/*.whl \
    && install --directory --owner 10001 --group 10001 /data

# Models go to /data/huggingface, and the cache to /data/ringmill. On this address the server does not start without a key.
ENV HOME=/data XDG_CACHE_HOME=/data RINGMILL_HOST=0.0.0.0
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000

# The first start downloads the model. http.client, unlike urllib, ignores a proxy that is set for that download.
HEALTHCHECK --start-period=1h --interval=15s --timeout=10s CMD ["python", "-c", \
    "import http.client, os, sys; \
    server = http.client.HTTPConnection('127.0.0.1', int(os.getenv('RINGMILL_PORT') or 8000)); \
    server.request('GET', '/health'); \
    sys.exit(server.getresponse().status != 200)"]

# No shell stands in between, so SIGTERM reaches the server, which drains.
ENTRYPOINT ["ringmill"]
CMD ["serve"]
