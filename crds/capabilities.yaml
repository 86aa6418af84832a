# Generated from operator/api by `node hack/generate.ts`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: capabilities.apwa.dev
spec:
  group: apwa.dev
  scope: Namespaced
  names:
    kind: Capability
    plural: capabilities
    singular: capability
    shortNames:
      - cap
    categories:
      - apwa
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - name: Ready
          type: string
          jsonPath: .status.conditions[?(@.type=="Ready")].status
        - name: Status
          type: string
          jsonPath: .status.conditions[?(@.type=="Ready")].reason
        - name: Image
          type: string
          jsonPath: .spec.image
        - name: Tools
          type: string
          jsonPath: .status.tools
          priority: 1
        - name: Age
          type: date
          jsonPath: .metadata.creationTimestamp
        - name: Message
          type: string
          jsonPath: .status.conditions[?(@.type=="Ready")].message
          priority: 1
      schema:
        openAPIV3Schema:
          type: object
          description: A tool server image, with a description for the manager and the network that it may reach.
          required:
            - spec
          properties:
            spec:
              description: The desired state.
              type: object
              required:
                - description
                - image
                - mcp
              properties:
                description:
                  type: string
                  minLength: 1
                  maxLength: 1024
                  description: What the tools can do. The manager model selects Capabilities by this text.
                image:
                  type: string
                  minLength: 1
                  maxLength: 512
                  description: A container image that contains an MCP server.
                mcp:
                  type: object
                  x-kubernetes-validations:
                    - rule: "[has(self.command), has(self.port)].filter(set, set).size() == 1"
                      message: set exactly one of command, port
                    - rule: "!has(self.path) || has(self.port)"
                      message: path needs port
                    - rule: "!has(self.args) || has(self.port)"
                      message: args needs port
                  description: How to start and connect to the MCP server.
                  properties:
                    command:
                      description: The command of an MCP server on standard input and output. It starts in /workspace.
                      minItems: 1
                      maxItems: 64
                      type: array
                      items:
                        type: string
                        maxLength: 16384
                    port:
                      description: The port of a Streamable HTTP server that the image's entry point starts.
                      type: integer
                      minimum: 1
                      maximum: 65535
                    path:
                      description: "The HTTP path of the MCP endpoint. Default: /mcp."
                      type: string
                      maxLength: 256
                      pattern: ^\/\S*$
                    args:
                      description: Arguments for the image's entry point.
                      minItems: 1
                      maxItems: 64
                      type: array
                      items:
                        type: string
                        maxLength: 16384
                hasBusyBox:
                  description: The image contains Debian's static BusyBox at /.apwa/busybox, so sandboxes need no init container. Only for mcp.command.
                  type: boolean
                tools:
                  description: "An allowlist of tool names. Default: all tools."
                  minItems: 1
                  maxItems: 120
                  type: array
                  items:
                    type: string
                    minLength: 1
                    maxLength: 100
                env:
                  description: The server's environment variables.
                  maxItems: 64
                  type: array
                  items:
                    type: object
                    required:
                      - name
                    x-kubernetes-validations:
                      - rule: "[has(self.value), has(self.secretKeyRef)].filter(set, set).size() == 1"
                        message: set exactly one of value, secretKeyRef
                    properties:
                      name:
                        type: string
                        minLength: 1
                        maxLength: 253
                        description: The variable's name.
                      value:
                        description: The variable's value.
                        type: string
                        maxLength: 16384
                      secretKeyRef:
                        description: The variable's value, from a Secret. Code that the tools run can read it.
                        type: object
                        required:
                          - name
                          - key
                        properties:
                          name:
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            description: The Secret, in the same namespace.
                          key:
                            type: string
                            minLength: 1
                            maxLength: 253
                            description: The key within the Secret.
                          optional:
                            description: Continue without the value if the Secret or key is missing.
                            type: boolean
                resources:
                  description: "The compute resources of one sandbox. Default: the chart's pods.resources.sandbox."
                  type: object
                  properties:
                    requests:
                      description: Container resource requests, with each quantity in quotes.
                      type: object
                      additionalProperties:
                        type: string
                        maxLength: 32
                    limits:
                      description: Container resource limits, with each quantity in quotes.
                      type: object
                      additionalProperties:
                        type: string
                        maxLength: 32
                runtimeClassName:
                  description: A RuntimeClass, such as gVisor or Kata.
                  type: string
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                deadline:
                  default: 2h
                  description: The maximum lifetime of a sandbox. When it expires, the subtask restarts.
                  type: string
                  maxLength: 32
                  pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                network:
                  description: "The destinations that a sandbox may connect to. Default: none."
                  type: object
                  properties:
                    egress:
                      description: Additional destinations to allow.
                      maxItems: 32
                      type: array
                      items:
                        type: object
                        required:
                          - ports
                        x-kubernetes-validations:
                          - rule: "[has(self.cidr), has(self.namespaceName)].filter(set, set).size() == 1"
                            message: set exactly one of cidr, namespaceName
                          - rule: "!has(self.podLabels) || has(self.namespaceName)"
                            message: podLabels needs namespaceName
                        properties:
                          cidr:
                            description: An IP address range, such as 10.2.0.0/16.
                            type: string
                            maxLength: 64
                          namespaceName:
                            description: Allow the pods of this namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          podLabels:
                            description: Allow only the pods in namespaceName that have these labels.
                            type: object
                            additionalProperties:
                              type: string
                          ports:
                            minItems: 1
                            maxItems: 32
                            type: array
                            description: The TCP ports to allow.
                            items:
                              type: integer
                              minimum: 1
                              maximum: 65535
                    internet:
                      description: Allow DNS, and TCP to public addresses.
                      type: boolean
            status:
              description: What the operator has seen.
              default:
                observedGeneration: -1
              type: object
              properties:
                observedGeneration:
                  description: The generation that the operator last reconciled.
                  type: integer
                conditions:
                  description: The object's conditions, compatible with kstatus.
                  type: array
                  items:
                    type: object
                    required:
                      - type
                      - status
                      - reason
                      - message
                      - lastTransitionTime
                    properties:
                      type:
                        type: string
                        description: Ready, Reconciling, Stalled, or a type specific to the kind.
                      status:
                        type: string
                        enum:
                          - "True"
                          - "False"
                          - Unknown
                        description: The status of the condition.
                      reason:
                        type: string
                        description: The cause, as a CamelCase identifier.
                      message:
                        type: string
                        description: What happened and what to do next.
                      observedGeneration:
                        description: The generation that the condition describes.
                        type: integer
                      lastTransitionTime:
                        type: string
                        description: The time at which the condition's status last changed.
                tools:
                  description: The names of the available tools.
                  type: array
                  items:
                    type: string
