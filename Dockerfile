# The light install, as docs/deploying.md describes it. The second stage leaves the source and pip's cache behind.
FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python3 -m venv --without-pip /light
# The server's account cannot write compiled Python later, so that is made now. NumPy's own tests take as much room.
RUN pip --python /light install ./light-install
RUN find /light -name tests -prune -exec rm -r {} +

FROM python:3.11-slim
COPY --from=build /light /light
RUN useradd --create-home server
USER server
EXPOSE 8080
ENTRYPOINT ["/light/bin/roberta-repro"]
CMD ["serve", "/model", "--host", "0.0.0.0"]
