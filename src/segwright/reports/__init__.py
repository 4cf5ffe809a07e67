"""Progress bars, training logs, tables, figures and HTML reports."""
