"""The forwarder agent, which delivers alerts to Alertmanager or a webhook."""
