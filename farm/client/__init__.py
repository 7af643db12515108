"""The client's side of a server: `Client`, its transport and its downloads."""
