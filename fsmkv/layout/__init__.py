"""Cache geometry, and the strided plans that copy one cache's tokens into another."""
