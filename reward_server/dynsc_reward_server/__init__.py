"""The reward server, which scores videos over HTTP."""
