# Three replicas behind one DNS name, for farcall.replicas("farcall:9090").
# This has not yet been run on a cluster. Push the image to your registry, name it below, and:
#
#   kubectl create secret generic farcall --from-literal token="$(openssl rand -hex 32)"
#   kubectl apply --filename examples/kubernetes.yaml

apiVersion: v1
kind: Service
metadata:
  name: farcall
spec:
  # Headless: the name gives every ready pod's address, so the client can balance call by call.
  clusterIP: None
  selector:
    app: farcall
  ports:
    - name: grpc
      port: 9090
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: farcall
spec:
  replicas: 3
  selector:
    matchLabels:
      app: farcall
  template:
    metadata:
      labels:
        app: farcall
    spec:
      # Otherwise the Service sets FARCALL_PORT, which the server would read as its --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than the server's --drain-time.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: farcall
          image: registry.example.com/farcall:0.1.0
          env:
            - name: FARCALL_TOKEN_FILE
              value: /run/secrets/farcall/token
            # Below the volume's limit, past which the pod is evicted.
            - name: FARCALL_MAX_STORE_SIZE
              value: "16000000000"
          ports:
            - name: grpc
              containerPort: 9090
          # The health port: gRPC probes cannot use TLS.
          startupProbe:
            grpc: {port: 9089}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 9089}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 9089}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # The CPU limit sets the engines' thread count, and the memory limit a session's.
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: token, mountPath: /run/secrets/farcall, readOnly: true}
            - {name: data, mountPath: /var/lib/farcall}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: token
          secret: {secretName: farcall}
        # A new pod starts empty. Clients send it executables again, but not published models.
        - name: data
          emptyDir: {sizeLimit: 20Gi}
        - name: tmp
          emptyDir: {}
