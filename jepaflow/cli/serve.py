"""`jepaflow serve`."""

from jepaflow.cli.result import Result


def serve(
    model: str, /, *, port: int = 8000, host: str = "127.0.0.1", target: str | None = None, device: str = "auto"
) -> Result:
    """Serve a model over HTTP until Ctrl-C: a page to drop files on, POST /predict, /docs and /health.

    Parameters
    ----------
    model
        A model URI, or an exported .safetensors file. An alias, as in models:/digits@champion, is followed.
    port
        By default 8000; 0 takes any free one.
    host
        By default 127.0.0.1, for this machine only. Any other needs a token in JEPAFLOW_SERVE_TOKEN.
    target
        Which label to predict, where the model has several; by default the gate's.
    device
        auto, the default, takes a GPU if there is one. Or cpu, mps, cuda or cuda:N.
    """
    from jepaflow.serving import server

    server.serve(model, port=port, host=host, target=target, device=device)
    return Result({"model_uri": model}, None)
