"""These modules lay out the plots, which the templates draw as SVG."""
