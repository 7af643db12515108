apiVersion: apps/v1
kind: Deployment
metadata:
  name: kernel-farm
spec:
  replicas: 2
  selector:
    matchLabels: {app: kernel-farm}
  template:
    metadata:
      labels: {app: kernel-farm}
    spec:
      # A Service named "farm" would otherwise set FARM_PORT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # This gives the pod an init process. As process 1, the server would inherit orphans that it does not reap.
      shareProcessNamespace: true
      # That is the pause of preStop, and the 30 s that a server takes to stop if Ray and the index have frozen.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: kernel-farm}
      containers:
        - name: server
          image: kernel-farm
          envFrom:
            - secretRef: {name: kernel-farm-s3}
            - secretRef: {name: kernel-farm-cache}
          env:
            - {name: FARM_RAY, value: "kernel-farm-head-svc:6379"}
            - {name: FARM_MAX_SIZE, value: 200GiB}
            # The autoscaler is asked for no more CPUs than this.
            - {name: FARM_WORKERS, value: "128"}
            - {name: FARM_WORKER_IDLE, value: 5m}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: kernel-farm-ray, key: auth_token}
          ports:
            - {name: http, containerPort: 8080}
          # Without Ray or the store a server still answers lookups, so only the index decides.
          readinessProbe:
            httpGet: {path: "/healthz?part=index", port: http}
            timeoutSeconds: 10
          # A restart mends no outage, so these two ask for a file that depends on nothing but the server itself.
          startupProbe:
            httpGet: {path: /static/base.css, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 36
          livenessProbe:
            httpGet: {path: /static/base.css, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The Service goes on sending connections to a pod for a moment after it begins to stop.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kernel-farm
spec:
  selector: {app: kernel-farm}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kernel-farm
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: kernel-farm}
