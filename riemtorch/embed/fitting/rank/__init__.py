"""The ranking loss: its negatives, and its sparse Euclidean gradient.

A sample is a node with all its targets, which share one set of negatives. With t = log(separation +
softening), which far out is the hyperbolic distance, and w = exp(-sharpness·t), each target p costs

    -log(w_p / (w_p + Σ w_negative)) / sharpness.

That cost is multiplied by the pair's weight, and by 1 + urgency·max(t_p - t_nearest negative - SLACK, 0),
taken as a constant: a target far behind many others matters most to the mean rank.
"""
