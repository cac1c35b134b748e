"""Agents that read an MQTT broker or an OPC UA server, and write what they receive to Kafka."""
