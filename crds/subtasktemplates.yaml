# Generated from operator/api by `node hack/generate.ts`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: subtasktemplates.apwa.dev
spec:
  group: apwa.dev
  scope: Namespaced
  names:
    kind: SubtaskTemplate
    plural: subtasktemplates
    singular: subtasktemplate
    shortNames:
      - stt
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
        - name: Model
          type: string
          jsonPath: .spec.model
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
          description: "One kind of work: a prompt with placeholders, and the shape of its answer."
          required:
            - spec
          properties:
            spec:
              description: The desired state.
              type: object
              x-kubernetes-validations:
                - rule: "[has(self.model), has(self.workflowGraph), has(self.tool)].filter(set, set).size() == 1"
                  message: set exactly one of model, workflowGraph, tool
                - rule: "[has(self.prompt), has(self.tool)].filter(set, set).size() == 1"
                  message: set exactly one of prompt, tool
                - rule: "!has(self.system) || has(self.prompt)"
                  message: system needs prompt
                - rule: "!has(self.capabilities) || has(self.model)"
                  message: capabilities needs model
                - rule: "!has(self.helpers) || has(self.model)"
                  message: helpers needs model
                - rule: "!has(self.attachments) || has(self.model)"
                  message: attachments needs model
                - rule: "!has(self.fallbackModels) || has(self.model)"
                  message: fallbackModels needs model
                - rule: "!has(self.parameters) || has(self.model)"
                  message: parameters needs model
                - rule: "!has(self.examples) || has(self.model)"
                  message: examples needs model
              properties:
                model:
                  description: The Model that generates the output.
                  type: string
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                fallbackModels:
                  description: Models to try in order, after an outage, a refusal, an oversized prompt or exhausted retries.
                  maxItems: 8
                  type: array
                  items:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                parameters:
                  description: Request fields, merged over each Model's parameters.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                workflowGraph:
                  description: A WorkflowGraph that generates the output, with the prompt as its query.
                  type: string
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                system:
                  description: The system prompt, a Liquid template.
                  type: string
                  maxLength: 262144
                prompt:
                  description: The user prompt, a Liquid template over the row's columns.
                  type: string
                  minLength: 1
                  maxLength: 262144
                examples:
                  description: Example rows and their outputs, sent as earlier turns of every request.
                  maxItems: 256
                  type: array
                  items:
                    type: object
                    required:
                      - input
                      - output
                    properties:
                      input:
                        type: object
                        description: The columns of an example row. They are rendered with the prompt.
                        x-kubernetes-preserve-unknown-fields: true
                      output:
                        x-kubernetes-preserve-unknown-fields: true
                        description: "The expected output: an object that matches output.schema, or a string if there is no schema."
                attachments:
                  description: Columns whose images are sent with the prompt. A cell holds an image or a list of them, and null is omitted.
                  maxItems: 32
                  type: array
                  items:
                    type: string
                    minLength: 1
                    maxLength: 256
                capabilities:
                  description: The Capabilities whose tools the model may call.
                  maxItems: 8
                  type: array
                  items:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                helpers:
                  description: Agents that the model may ask.
                  maxItems: 8
                  type: array
                  x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, a.name == b.name))
                      message: names must be unique
                  items:
                    type: object
                    required:
                      - name
                      - description
                    properties:
                      name:
                        type: string
                        maxLength: 40
                        pattern: ^[a-z][-a-z0-9_]*$
                        description: The leader calls it as the tool ask_NAME.
                      description:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: What the leader is told that it is good for.
                      system:
                        description: Its system prompt. It sees only this and the leader's request.
                        type: string
                        maxLength: 65536
                      model:
                        description: "Its Model. Default: the leader's."
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      capabilities:
                        description: The Capabilities whose tools it may call.
                        maxItems: 8
                        type: array
                        items:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                maxTurns:
                  description: "The most replies of an agent with tools. Default: 20."
                  type: integer
                  minimum: 1
                  maximum: 500
                maxToolOutputBytes:
                  description: "The maximum bytes of one tool's output that are sent to the model. Default: 16384."
                  type: integer
                  minimum: 1
                  maximum: 1048576
                tool:
                  description: Run this single tool call for each row, without a model.
                  type: object
                  required:
                    - capability
                    - name
                  properties:
                    capability:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      description: The Capability that provides the tool.
                    name:
                      type: string
                      minLength: 1
                      maxLength: 100
                      description: The tool's name.
                    arguments:
                      description: The tool's arguments. Each string is a constant or one whole {{ placeholder }}.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                files:
                  description: The input files and artifacts of the sandboxes.
                  type: object
                  properties:
                    inputs:
                      description: Files to write to each sandbox before the first tool call.
                      maxItems: 32
                      type: array
                      items:
                        type: object
                        required:
                          - path
                          - content
                        properties:
                          path:
                            type: string
                            maxLength: 255
                            pattern: ^(\w[-\w.]*\/)*\w[-\w.]*$
                            description: A path relative to /workspace.
                          content:
                            type: string
                            maxLength: 262144
                            description: The file's content, a Liquid template.
                    artifacts:
                      description: Files to store after the subtask. `apwa job files` downloads them.
                      maxItems: 32
                      type: array
                      items:
                        type: object
                        required:
                          - path
                        properties:
                          path:
                            type: string
                            maxLength: 255
                            pattern: ^(\w[-\w.]*\/)*\w[-\w.]*$
                            description: A path relative to /workspace.
                          optional:
                            description: The subtask may succeed without this file.
                            type: boolean
                    maxArtifactBytes:
                      description: "The maximum total size of one subtask's artifacts, in bytes. Default: 8 MiB."
                      type: integer
                      minimum: 1
                      maximum: 67108864
                retries:
                  default: 3
                  description: The maximum retries after a failed attempt. A rate limit response does not count as an attempt.
                  type: integer
                  minimum: 0
                  maximum: 20
                timeout:
                  default: 10m
                  description: The timeout of one model request or tool call.
                  type: string
                  maxLength: 32
                  pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                output:
                  description: "The output's schema and assertions. Default: one text column named after the step."
                  type: object
                  properties:
                    schema:
                      description: A JSON Schema for an object. Its properties become columns.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    assertions:
                      description: Conditions that every output must satisfy.
                      maxItems: 32
                      type: array
                      items:
                        type: object
                        required:
                          - that
                          - message
                        properties:
                          that:
                            type: string
                            minLength: 1
                            maxLength: 4096
                            description: A Liquid condition over the row's columns and `output`, the model's output.
                          message:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The feedback that the model receives when the condition is false.
                cache:
                  description: Controls the reuse of cached responses.
                  type: object
                  required:
                    - revision
                  properties:
                    revision:
                      type: string
                      maxLength: 63
                      description: Part of the cache key. Change it to request new responses.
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
