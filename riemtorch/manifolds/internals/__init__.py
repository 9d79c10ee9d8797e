"""What supports the base class and its subclasses: precision, arguments, learned curvatures and scales."""
