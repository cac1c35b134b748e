# Two workers and weekly retraining. Set the image and the brokers, and create the secret first: see docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: plantwatch
data:
  PLANTWATCH_BROKERS: kafka:9092
  PLANTWATCH_DB: file:/secrets/db
  PLANTWATCH_WEB__TOKEN: file:/secrets/token
---
apiVersion: v1
kind: Service
metadata:
  name: plantwatch
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: plantwatch, app.kubernetes.io/component: worker}
  ports:
    - {name: http, port: 6066}
---
# A StatefulSet for its stable names: a pod that restarts under the same name regains its partitions immediately.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: plantwatch
spec:
  replicas: 2
  serviceName: plantwatch
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: plantwatch, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: plantwatch, app.kubernetes.io/component: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "6066"}
    spec:
      enableServiceLinks: false  # they would arrive as PLANTWATCH_* variables
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: plantwatch:0.1.0
          args: [run]
          envFrom:
            - configMapRef: {name: plantwatch}
          ports:
            - {name: http, containerPort: 6066}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: secrets, secret: {secretName: plantwatch, defaultMode: 0440}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: plantwatch-retrain
spec:
  schedule: "17 3 * * 0"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # Invalid settings, or a model held for review: a retry would change neither.
          - {action: FailJob, onExitCodes: {operator: In, values: [2, 3]}}
      template:
        metadata:
          labels: {app.kubernetes.io/name: plantwatch, app.kubernetes.io/component: retrain}
        spec:
          restartPolicy: Never
          enableServiceLinks: false
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: retrain
              image: plantwatch:0.1.0
              args: [retrain, --json]
              envFrom:
                - configMapRef: {name: plantwatch}
              resources:
                requests: {cpu: "1", memory: 1Gi}
                limits: {memory: 4Gi}
              securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: secrets, mountPath: /secrets, readOnly: true}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: secrets, secret: {secretName: plantwatch, defaultMode: 0440}}
            - {name: tmp, emptyDir: {}}
