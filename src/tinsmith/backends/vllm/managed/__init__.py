"""vLLM servers that we start on Ray and keep running."""
