"""`fsmkv doctor`: what works on this host or towards a peer, what does not, why, and the remedy."""
