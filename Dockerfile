# The light install, as docs/deploying.md describes it. The second stage leaves the compiler behind.
FROM python:3.11-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
WORKDIR /source
COPY . .
RUN python3 -m venv --without-pip /light
RUN pip --python /light install --requirement requirements-light.txt
RUN pip --python /light install --no-deps .
RUN find /light -name tests -prune -exec rm -r {} +

FROM python:3.11-slim
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists
COPY --from=build /light /light
RUN useradd --create-home server
USER server
EXPOSE 8080
ENTRYPOINT ["/light/bin/roberta-repro"]
CMD ["serve", "/model", "--host", "0.0.0.0"]
