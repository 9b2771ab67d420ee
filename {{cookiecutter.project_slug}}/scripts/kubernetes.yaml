# One training job on several nodes. docs/guides/kubernetes.md says what to change.
# If a pod is lost, the others fail too. Kubernetes starts them all again, and the run resumes.
apiVersion: v1
kind: Service
metadata:
  name: training
spec:
  clusterIP: None # This gives each pod a name, such as training-0.training.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: training
---
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completionMode: Indexed
  completions: 2 # the number of nodes, here and twice below
  parallelism: 2
  backoffLimit: 40 # Each restart of the job counts once for each node that was not pre-empted.
  podReplacementPolicy: Failed # A new pod waits until the old one has finished saving.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    spec:
      subdomain: training
      restartPolicy: Never
      terminationGracePeriodSeconds: 300 # One step, one save and its upload must fit into this.
      containers:
        - name: training
          image: registry.example/kindling-project:1
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(NODE)
            - --master-addr=training-0.training
            - --master-port=29500
            - /project/train.py
          args:
            - +experiment=NAME
            - data.path=s3://BUCKET/data
            - data.shared_cache=s3://BUCKET/cache
            - run_dir=s3://BUCKET/runs/first
          env:
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT # torchrun would kill its workers after 30.
              value: "290"
          envFrom:
            - secretRef:
                name: bucket-credentials
          resources:
            requests:
              cpu: "32"
              memory: 256Gi
            limits:
              nvidia.com/gpu: "8"
          volumeMounts:
            - { name: work, mountPath: /job }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: work
          emptyDir: {}
        - name: shared-memory # A container's own 64 MB is too little for loader workers.
          emptyDir: { medium: Memory }
