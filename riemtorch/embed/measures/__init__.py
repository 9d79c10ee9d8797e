"""Measures of an embedding: mean rank and MAP, distortion, and the AUC of link prediction."""
