"""The lowerings of TensorFlow's ops that are not elementwise."""
