"""Writers for prediction tables, the HTML report, sorted directories and Label Studio tasks."""
