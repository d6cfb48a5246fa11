"""The figures, drawn with matplotlib and converted to interactive charts for the page."""
