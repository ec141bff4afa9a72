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
CMD ["pytest", "-k", "local and not first_release and not stored_data"]
