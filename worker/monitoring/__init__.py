"""Training, scoring and auditing of assets. Nothing here uses Kafka, SQL, files or the wall clock."""
