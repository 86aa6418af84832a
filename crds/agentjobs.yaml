# Generated from operator/api by `node hack/generate.ts`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: agentjobs.apwa.dev
spec:
  group: apwa.dev
  scope: Namespaced
  names:
    kind: AgentJob
    plural: agentjobs
    singular: agentjob
    shortNames:
      - aj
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
        - name: Succeeded
          type: integer
          jsonPath: .status.progress.succeeded
        - name: Failed
          type: integer
          jsonPath: .status.progress.failed
        - name: Total
          type: integer
          jsonPath: .status.progress.total
        - name: Cost
          type: number
          jsonPath: .status.progress.usage.cost
        - name: Unconfirmed
          type: number
          jsonPath: .status.progress.unconfirmed.cost
        - name: Outdated
          type: string
          jsonPath: .status.conditions[?(@.type=="Outdated")].status
          priority: 1
        - name: Seconds left
          type: integer
          jsonPath: .status.progress.secondsLeft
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
          description: Work to finish, as steps over tables. Its outputs become DataTables.
          required:
            - spec
          properties:
            spec:
              description: What is wanted.
              type: object
              x-kubernetes-validations:
                - rule: (size(self.steps) > 0) != has(self.task)
                  message: set exactly one of steps, task
              properties:
                steps:
                  default: []
                  description: The work, each step after its inputs.
                  maxItems: 64
                  type: array
                  x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, a.name == b.name))
                      message: names must be unique
                  items:
                    type: object
                    required:
                      - name
                    x-kubernetes-validations:
                      - rule: "[has(self.template), has(self.sql)].filter(set, set).size() == 1"
                        message: set exactly one of template, sql
                      - rule: "!has(self.forEach) || has(self.template)"
                        message: forEach needs template
                      - rule: "!has(self.replicas) || has(self.template)"
                        message: replicas needs template
                      - rule: "!has(self.as) || has(self.template)"
                        message: as needs template
                      - rule: "!has(self.explode) || has(self.template)"
                        message: explode needs template
                      - rule: "!has(self.groupBy) || has(self.forEach)"
                        message: groupBy needs forEach
                      - rule: "!has(self.oversize) || has(self.groupBy)"
                        message: oversize needs groupBy
                    properties:
                      name:
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                        description: The name by which later steps and outputs read this result.
                      template:
                        description: The SubtaskTemplate to run.
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      forEach:
                        description: A DataTable or an earlier step. Without it there is one subtask.
                        type: string
                        minLength: 1
                        maxLength: 253
                      groupBy:
                        description: One subtask per group. [] is the whole table.
                        maxItems: 32
                        type: array
                        items:
                          type: string
                          minLength: 1
                          maxLength: 256
                      oversize:
                        description: "For a group beyond the model's contextWindow. Tree reduces it in parts. Default: Fail."
                        type: string
                        enum:
                          - Fail
                          - Tree
                      replicas:
                        description: Run each subtask this many times, numbered in `replica`.
                        type: integer
                        minimum: 1
                        maximum: 1000
                      as:
                        description: Nest the output fields under this one column.
                        type: string
                        minLength: 1
                        maxLength: 256
                      explode:
                        description: An array field of the answer. The result has a row per element.
                        type: string
                        minLength: 1
                        maxLength: 256
                      sql:
                        description: One SELECT over DataTables and earlier steps.
                        type: string
                        minLength: 1
                        maxLength: 65536
                      failedInputs:
                        description: "For a group or query with a failed input row. Skip leaves it out and counts it. Default: Fail."
                        type: string
                        enum:
                          - Fail
                          - Skip
                task:
                  description: The work in words, for a manager model to plan.
                  type: object
                  required:
                    - prompt
                    - manager
                  properties:
                    prompt:
                      type: string
                      minLength: 1
                      maxLength: 16384
                      description: What to do, in words.
                    manager:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      description: The Model that plans. It must be able to call tools.
                    models:
                      default: []
                      description: "The Models that may do the work. Default: the manager's."
                      maxItems: 16
                      type: array
                      items:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    tables:
                      default: []
                      description: The DataTables that it may read.
                      maxItems: 64
                      type: array
                      items:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    capabilities:
                      description: The Capabilities that it may give to workers.
                      maxItems: 32
                      type: array
                      items:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    cellValues:
                      default: Shown
                      description: Whether the manager's model may see any cell or answer. Withheld leaves it names, types and counts.
                      type: string
                      enum:
                        - Shown
                        - Withheld
                    approval:
                      default: None
                      description: Whether a user must approve each batch before it runs.
                      type: string
                      enum:
                        - None
                        - Required
                    maxRounds:
                      default: 8
                      description: The most planning rounds.
                      type: integer
                      minimum: 1
                      maximum: 50
                    maxToolCalls:
                      default: 48
                      description: The most tool calls in one round.
                      type: integer
                      minimum: 1
                      maximum: 200
                outputs:
                  default: []
                  description: The tables to publish.
                  maxItems: 32
                  type: array
                  x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, a.name == b.name))
                      message: names must be unique
                  items:
                    type: object
                    required:
                      - name
                    properties:
                      name:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        description: The DataTable to publish.
                      from:
                        description: "The step that gives the rows. Default: the last one. With a task, the manager chooses."
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                      columns:
                        description: The columns to keep, in error rows too.
                        minItems: 1
                        maxItems: 1000
                        type: array
                        items:
                          type: string
                          minLength: 1
                          maxLength: 256
                      contract:
                        description: What must hold before anything is published.
                        type: object
                        properties:
                          rows:
                            description: The exact number of rows.
                            type: integer
                            minimum: 0
                          rowsMatch:
                            description: As many rows as this DataTable or step. Tolerated failures count.
                            type: string
                            minLength: 1
                            maxLength: 253
                          unique:
                            description: No two rows agree on all of these columns.
                            minItems: 1
                            maxItems: 32
                            type: array
                            items:
                              type: string
                              minLength: 1
                              maxLength: 256
                          schema:
                            description: A JSON Schema that every row meets.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          checks:
                            description: Checks in SQL.
                            maxItems: 32
                            type: array
                            items:
                              type: object
                              required:
                                - name
                                - sql
                              properties:
                                name:
                                  type: string
                                  minLength: 1
                                  maxLength: 128
                                  description: What to call a violation.
                                sql:
                                  type: string
                                  minLength: 1
                                  maxLength: 65536
                                  description: A SELECT over `output`, DataTables and steps. Any row it returns is a violation.
                      export:
                        description: Also write the rows to a file, which is complete or absent.
                        type: object
                        x-kubernetes-validations:
                          - rule: "[has(self.s3), has(self.volume)].filter(set, set).size() == 1"
                            message: set exactly one of s3, volume
                        properties:
                          s3:
                            description: The object to write.
                            type: object
                            required:
                              - bucket
                              - key
                            properties:
                              bucket:
                                type: string
                                minLength: 3
                                maxLength: 63
                                description: The bucket.
                              key:
                                type: string
                                minLength: 1
                                maxLength: 1024
                                description: An object key. A source may give a glob, or a prefix that ends in "/".
                              endpoint:
                                description: "An S3-compatible server. Default: AWS."
                                type: string
                                maxLength: 2048
                                pattern: ^https?:\/\/[^\s/@]+(\/\S*)?$
                              region:
                                default: us-east-1
                                description: The bucket's region.
                                type: string
                                maxLength: 64
                              secretName:
                                description: A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                              serviceAccountName:
                                description: A ServiceAccount with a workload identity, in place of a Secret.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                              network:
                                type: object
                                description: What pods may reach besides the destination that the URL itself opens.
                                properties:
                                  egress:
                                    description: Further destinations to allow.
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
                                          description: An address range, such as 10.2.0.0/16.
                                          type: string
                                          maxLength: 64
                                        namespaceName:
                                          description: The pods of this namespace.
                                          type: string
                                          maxLength: 253
                                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                                        podLabels:
                                          description: Only the pods of that namespace with these labels.
                                          type: object
                                          additionalProperties:
                                            type: string
                                        ports:
                                          minItems: 1
                                          maxItems: 32
                                          type: array
                                          description: TCP ports.
                                          items:
                                            type: integer
                                            minimum: 1
                                            maximum: 65535
                          volume:
                            description: The file to write.
                            type: object
                            required:
                              - claimName
                              - path
                            properties:
                              claimName:
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                                description: A PersistentVolumeClaim in the same namespace.
                              path:
                                type: string
                                minLength: 1
                                maxLength: 1024
                                description: A path within the volume. A source may give a glob or a folder.
                          format:
                            description: "Default: from the name's extension, else jsonl."
                            type: string
                            enum:
                              - jsonl
                              - csv
                              - parquet
                          spreadsheetSafe:
                            default: true
                            description: "CSV: put an apostrophe before text that a spreadsheet would run as a formula."
                            type: boolean
                budget:
                  description: The most that one run may spend. A spent budget pauses it until you raise it.
                  type: object
                  properties:
                    tokens:
                      description: Prompt and answer tokens.
                      type: integer
                      minimum: 0
                    cost:
                      description: Money, in the currency of the Models' prices.
                      type: number
                      minimum: 0
                    subtasks:
                      description: Subtasks that are run and not reused.
                      type: integer
                      minimum: 0
                tolerateFailures:
                  default: 0
                  description: How many subtasks may fail without failing the job.
                  type: integer
                  minimum: 0
                sample:
                  description: Run only this many rows, publish nothing and project the full cost.
                  type: integer
                  minimum: 1
                  maximum: 1000
                workers:
                  default: 1
                  description: Worker pods.
                  type: integer
                  minimum: 1
                  maximum: 256
                sandboxes:
                  description: "The most sandboxes at once. Default: 16."
                  type: integer
                  minimum: 1
                  maximum: 256
                suspend:
                  default: false
                  description: Start no further calls until this is unset.
                  type: boolean
                schedule:
                  description: A cron expression. Each tick re-reads the sources and runs.
                  type: string
                  maxLength: 128
                timeZone:
                  default: UTC
                  description: The schedule's IANA time zone.
                  type: string
                  maxLength: 64
                runId:
                  description: Change it to start a new run. Answers already bought are reused.
                  type: string
                  maxLength: 63
                rerunOnChange:
                  default: false
                  description: Start a new run when a table, template or model changes.
                  type: boolean
            status:
              description: What the operator has seen.
              default:
                observedGeneration: -1
              type: object
              properties:
                observedGeneration:
                  description: The generation that the operator last acted on.
                  type: integer
                conditions:
                  description: The state, as kstatus reads it.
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
                        description: Ready, Reconciling, Stalled or one particular to the kind.
                      status:
                        type: string
                        enum:
                          - "True"
                          - "False"
                          - Unknown
                        description: Whether the condition holds.
                      reason:
                        type: string
                        description: The cause, as one word.
                      message:
                        type: string
                        description: What happened and what to do next.
                      observedGeneration:
                        description: The generation that the condition speaks of.
                        type: integer
                      lastTransitionTime:
                        type: string
                        description: When the status last changed.
                run:
                  description: The id of the current run.
                  type: string
                runNumber:
                  description: How many runs have started.
                  type: integer
                  minimum: 0
                workHash:
                  description: A hash of the work that the run does. It tells when the job's is edited.
                  type: string
                inputsHash:
                  description: A hash of the tables, templates and models that the run pinned.
                  type: string
                startTime:
                  description: When the run started.
                  type: string
                progress:
                  type: object
                  required:
                    - expanded
                    - succeeded
                    - failed
                    - pending
                    - reused
                    - skipped
                    - total
                    - steps
                    - usage
                    - unconfirmed
                    - retries
                    - throttled
                  description: How far the run is.
                  properties:
                    expanded:
                      type: integer
                      minimum: 0
                      description: "Subtasks known so far: succeeded + failed + pending."
                    succeeded:
                      type: integer
                      minimum: 0
                      description: Subtasks with a committed answer.
                    failed:
                      type: integer
                      minimum: 0
                      description: Subtasks that ended as an error row.
                    pending:
                      type: integer
                      minimum: 0
                      description: Subtasks that are waiting or running.
                    reused:
                      type: integer
                      minimum: 0
                      description: Succeeded subtasks that cost nothing.
                    skipped:
                      type: integer
                      minimum: 0
                      description: Failed input rows that were left out.
                    total:
                      type: integer
                      minimum: 0
                      description: The subtasks expected in all. It can change as steps finish.
                    steps:
                      type: array
                      description: The same counts by step.
                      items:
                        type: object
                        required:
                          - expanded
                          - succeeded
                          - failed
                          - pending
                          - reused
                          - skipped
                          - total
                          - name
                        properties:
                          expanded:
                            type: integer
                            minimum: 0
                            description: "Subtasks known so far: succeeded + failed + pending."
                          succeeded:
                            type: integer
                            minimum: 0
                            description: Subtasks with a committed answer.
                          failed:
                            type: integer
                            minimum: 0
                            description: Subtasks that ended as an error row.
                          pending:
                            type: integer
                            minimum: 0
                            description: Subtasks that are waiting or running.
                          reused:
                            type: integer
                            minimum: 0
                            description: Succeeded subtasks that cost nothing.
                          skipped:
                            type: integer
                            minimum: 0
                            description: Failed input rows that were left out.
                          total:
                            type: integer
                            minimum: 0
                            description: The subtasks expected in all. It can change as steps finish.
                          name:
                            type: string
                            description: The step.
                    usage:
                      type: object
                      required:
                        - calls
                        - inputTokens
                        - outputTokens
                        - cost
                      description: What the run has spent.
                      properties:
                        calls:
                          type: integer
                          minimum: 0
                          description: Requests that the endpoint accepted, retries included.
                        inputTokens:
                          type: integer
                          minimum: 0
                          description: Prompt tokens.
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Answer tokens, reasoning included.
                        cost:
                          type: number
                          description: Their price, for the Models that state one.
                    unconfirmed:
                      type: object
                      required:
                        - tokens
                        - cost
                      description: The most that calls with no usage report may have cost. It counts against the budget.
                      properties:
                        tokens:
                          type: integer
                          minimum: 0
                          description: Tokens.
                        cost:
                          type: number
                          description: Their price.
                    retries:
                      type: integer
                      minimum: 0
                      description: Attempts that failed and were made again.
                    throttled:
                      type: integer
                      minimum: 0
                      description: Requests that the endpoint refused with a rate limit.
                    secondsLeft:
                      description: The time left at the recent rate.
                      type: integer
                      minimum: 0
                    manager:
                      description: How far the planning is, for a job with a task.
                      type: object
                      required:
                        - round
                        - phase
                        - calls
                      properties:
                        round:
                          type: integer
                          minimum: 0
                          description: The planning round.
                        phase:
                          type: string
                          enum:
                            - Explore
                            - Report
                            - Trial
                            - Validate
                            - Approval
                            - Run
                          description: Where the round is.
                        calls:
                          type: integer
                          minimum: 0
                          description: Questions put to the manager's model in this run.
                        plan:
                          description: The id of the plan that runs or awaits approval.
                          type: string
                    stage:
                      description: What an optimisation is doing.
                      type: string
                    projected:
                      description: "After a sample or a trial, or before an optimisation: what the whole run would spend."
                      type: object
                      required:
                        - calls
                        - inputTokens
                        - outputTokens
                        - cost
                      properties:
                        calls:
                          type: integer
                          minimum: 0
                          description: Requests that the endpoint accepted, retries included.
                        inputTokens:
                          type: integer
                          minimum: 0
                          description: Prompt tokens.
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Answer tokens, reasoning included.
                        cost:
                          type: number
                          description: Their price, for the Models that state one.
                ended:
                  description: How the run ended.
                  type: object
                  required:
                    - as
                    - reason
                    - message
                    - time
                  properties:
                    as:
                      type: string
                      enum:
                        - Complete
                        - Failed
                        - Invalid
                      description: Invalid means that it failed before any call.
                    reason:
                      type: string
                      description: The cause, as one word.
                    message:
                      type: string
                      description: What happened and what to do next.
                    time:
                      type: string
                      description: When it ended.
                yielded:
                  description: Set while the run has given up its pods, so that a queued job could start.
                  type: object
                  required:
                    - reason
                    - terms
                  properties:
                    reason:
                      type: string
                      description: Why the run stood still.
                    terms:
                      type: string
                      description: A hash of its budget, prices, approval and suspend. It queues when they change.
                    retryTime:
                      description: When it queues to see whether a fault has passed.
                      type: string
                reloading:
                  description: The sources that are read again before the next scheduled run.
                  type: object
                  required:
                    - since
                    - tables
                  properties:
                    since:
                      type: string
                      description: When the schedule asked for it.
                    tables:
                      type: array
                      description: The DataTables.
                      items:
                        type: string
