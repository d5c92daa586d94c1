"""An OpenAI-compatible server. `app.py` has `serve_adapters` and `create_app`."""
