"""Pure answer extraction and comparison."""
