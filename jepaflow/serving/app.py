"""The routes of `jepaflow serve`. Its two pages load nothing from elsewhere."""

import secrets
import threading
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, File, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

import jepaflow
from jepaflow.configs.support.pages import templates_beside
from jepaflow.serving.following import Follower
from jepaflow.serving.guard import MAX_REQUEST_BYTES, Guard
from jepaflow.serving.uploads import MAX_SAMPLES, predictions_for

PAGES = templates_beside(__file__)
POLICY = (
    "default-src 'none'; img-src blob: data:; style-src 'unsafe-inline'; script-src 'nonce-{}'; connect-src 'self'; "
    "frame-ancestors 'none'"
)


class Prediction(BaseModel):
    """One for each image, or for each window of a recording."""

    name: str = Field(description="The file's name, with [N] for an image of a stack; or the record's.")
    start_seconds: float | None = Field(None, description="Only for a window: where it starts in its recording.")
    end_seconds: float | None = Field(None, description="Only for a window: where it ends.")
    label: str | None = Field(None, description="The most probable class.")
    probabilities: dict[str, float | None] | None = Field(None, description="By class.")
    value: float | None = Field(None, description="In place of those two, where the model predicts a number.")
    confidence: float | None = Field(None, description="From 0 to 1, and low for unfamiliar input; null if unknown.")
    unfamiliar: int | None = Field(None, description="1 for input unlike the training data, else 0; null if unknown.")


class Answer(BaseModel):
    """What POST /predict returns."""

    model: str = Field(description="The version that answered, such as models:/cells/3.")
    predictions: list[Prediction] = Field(description="In the order of the files.")


class Health(BaseModel):
    """What GET /health returns."""

    status: Literal["ok", "stale"] = Field(description="stale while the alias cannot be followed; the log says why.")
    model: str = Field(description="The version that answers now.")


class Refusal(BaseModel):
    """What comes with any 4xx status."""

    detail: str = Field(description="What is wrong, and what to do.")


REFUSALS = {
    400: "The form is malformed, or has over 1,000 files.",
    401: "The server has a token, and the request does not bear it.",
    403: "The server has no token, and the request names another host or comes from another site's page.",
    413: f"The request is over {MAX_REQUEST_BYTES >> 20} MiB, or holds over {MAX_SAMPLES:,} samples.",
    422: "No file was sent, or one cannot be read. It is named, and none is answered.",
}


def make_app(follower: Follower, token: str | None) -> FastAPI:
    app = FastAPI(title="jepaflow", version=jepaflow.__version__, docs_url=None, redoc_url=None)
    app.add_middleware(Guard, token=token)
    predicting = threading.Lock()  # one request has all the cores, and only its samples are in memory

    @app.post(
        "/predict",
        response_model_exclude_unset=True,
        responses={status: {"model": Refusal, "description": text} for status, text in REFUSALS.items()},
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],  # for the schema; Guard checks it
    )
    def predict(files: Annotated[list[UploadFile], File()]) -> Answer:
        """Labels the files in the multipart field `files`. Send a WFDB record's header and signal files together."""
        version = follower.current()
        with predicting:
            return Answer.model_validate({"model": version.uri, "predictions": predictions_for(files, version)})

    @app.get("/health")
    def health() -> Health:
        """Needs no token."""
        return Health(model=follower.current().uri, status="stale" if follower.stale else "ok")

    @app.get("/", include_in_schema=False)
    def drop_page() -> HTMLResponse:
        version = follower.current()
        return _page("drop", model=version.uri, noun=version.modality.file, needs_token=token is not None)

    @app.get("/docs", include_in_schema=False)
    def docs_page(request: Request) -> HTMLResponse:
        return _page("docs", schema=app.openapi(), url=request.base_url, needs_token=token is not None)

    @app.exception_handler(RequestValidationError)
    def no_files(_request: Request, _error: RequestValidationError) -> JSONResponse:
        advice = "No file was sent. Send them in the multipart field `files`, as curl -F files=@a.png does."
        return JSONResponse({"detail": advice}, 422)

    return app


def _page(name: str, **values: Any) -> HTMLResponse:
    nonce = secrets.token_urlsafe()
    page = PAGES.get_template(f"{name}.html.jinja").render(nonce=nonce, **values)
    return HTMLResponse(page, headers={"Content-Security-Policy": POLICY.format(nonce)})
