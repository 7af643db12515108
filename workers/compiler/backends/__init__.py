"""The back ends that turn lowered GPU kernels into an image."""
