FROM python:3.12-slim AS party
RUN useradd --create-home fedbus && install --directory --owner fedbus /app /keys /relay
WORKDIR /app
COPY --chown=fedbus . .
RUN pip install --no-cache-dir .
USER fedbus
CMD ["fedbus", "demo"]

FROM party AS tests
USER root
RUN pip install --no-cache-dir '.[dev]'
USER fedbus
# The tests on the embedded bus that need nothing but the image: no broker, Java, git or download.
CMD ["pytest", "tests/audit", "tests/backends", "tests/cli", "tests/consortium", "tests/relay", "tests/transfer", \
     "-k", "local and not localhost and not first_release and not prometheus"]
