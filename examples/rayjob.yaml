# kubectl apply -f rayjob.yaml
# The image needs paceline with the extras ray, s3 and mujoco. The secret has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: paceline-cheetah
spec:
  entrypoint: >-
    paceline train appo HalfCheetah-v5 --cluster auto --workers 64 --envs 512 --steps 100000000
    --eval-every 1000000 --eval-parallel --out s3://my-bucket/runs/cheetah --resume
  backoffLimit: 3 # Each retry carries on from the latest checkpoint.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Its cores are for the driver, which learns.
      template:
        spec:
          containers:
            - name: head
              image: my-registry/paceline:latest
              envFrom:
                - secretRef:
                    name: s3-credentials
              resources:
                limits: { cpu: "8", memory: 16Gi }
    workerGroupSpecs:
      - groupName: samplers
        minReplicas: 0
        maxReplicas: 9
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: my-registry/paceline:latest
                resources:
                  limits: { cpu: "8", memory: 8Gi }
