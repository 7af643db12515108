"""Front ends, which run on the client and turn a framework's objects into source bytes."""
