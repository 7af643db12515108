"""What only a server does: its background loops, its place among other servers, its health and its tokens."""
