"""A stock `pipeline` behind FastAPI, as it is usually written."""

import sys
from typing import Any

import uvicorn
from fastapi import FastAPI
from transformers import pipeline

if __name__ == "__main__":
    app, classify = FastAPI(), pipeline("text-classification", sys.argv[1], top_k=None, device="cpu")

    @app.get("/health")
    def health() -> None:
        return None

    @app.post("/predict")
    def predict(body: dict[str, str]) -> Any:
        return classify(body["inputs"])[0]

    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="error")
