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
              description: The desired state.
              type: object
              x-kubernetes-validations:
                - rule: (size(self.steps) > 0) != has(self.task)
                  message: set exactly one of steps, task
              properties:
                steps:
                  default: []
                  description: The steps to run, each listed after its inputs.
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
                      - rule: "[has(self.template), has(self.sql), has(self.split), has(self.match), has(self.cluster)].filter(set, set).size() == 1"
                        message: set exactly one of template, sql, split, match, cluster
                      - rule: "!has(self.forEach) || has(self.template) || has(self.split)"
                        message: forEach needs template or split
                      - rule: "!has(self.split) || has(self.forEach)"
                        message: split needs forEach
                      - rule: "!has(self.groupBy) || has(self.template)"
                        message: groupBy needs template
                      - rule: "!has(self.replicas) || has(self.template)"
                        message: replicas needs template
                      - rule: "!has(self.rowsPerRequest) || has(self.template)"
                        message: rowsPerRequest needs template
                      - rule: "!has(self.rowsPerRequest) || has(self.forEach)"
                        message: rowsPerRequest needs forEach
                      - rule: "!has(self.optimize) || has(self.template)"
                        message: optimize needs template
                      - rule: "!has(self.optimize) || has(self.forEach)"
                        message: optimize needs forEach
                      - rule: "!has(self.optimize) || !(has(self.rowsPerRequest) || has(self.groupBy))"
                        message: optimize excludes rowsPerRequest and groupBy
                      - rule: "!has(self.as) || has(self.template)"
                        message: as needs template
                      - rule: "!has(self.explode) || has(self.template)"
                        message: explode needs template
                      - rule: "!has(self.groupBy) || has(self.forEach)"
                        message: groupBy needs forEach
                      - rule: "!has(self.oversize) || has(self.groupBy)"
                        message: oversize needs groupBy
                      - rule: "!has(self.combineTemplate) || (has(self.oversize) && self.oversize == 'Tree')"
                        message: 'combineTemplate needs "oversize: Tree"'
                    properties:
                      name:
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                        description: The name by which later steps and outputs refer to this step's result.
                      template:
                        description: The SubtaskTemplate to run.
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      forEach:
                        description: A DataTable or an earlier step, with one subtask per row. Without it there is one subtask.
                        type: string
                        minLength: 1
                        maxLength: 253
                      groupBy:
                        description: Run one subtask per group of rows with equal values in these columns. [] groups the whole table.
                        maxItems: 32
                        type: array
                        items:
                          type: string
                          minLength: 1
                          maxLength: 256
                      oversize:
                        description: "How to handle a group that exceeds the Model's contextWindow. Tree reduces it in parts. Default: Fail."
                        type: string
                        enum:
                          - Fail
                          - Tree
                      combineTemplate:
                        description: "The SubtaskTemplate that combines the outputs of a tree's parts. Default: the step's template."
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      replicas:
                        description: Run each subtask this many times, numbered in `replica`.
                        type: integer
                        minimum: 1
                        maximum: 1000
                      rowsPerRequest:
                        description: "Send up to this many rows in one request. Rows of one request can influence each other. Default: 1."
                        type: integer
                        minimum: 1
                        maximum: 200
                      optimize:
                        description: Test cheaper Models and pack sizes on a sample, and run the cheapest that agrees with the reference.
                        type: object
                        required:
                          - minAgreement
                        properties:
                          minAgreement:
                            type: number
                            minimum: 0.5
                            maximum: 0.999
                            description: "The share of rows whose output must agree with the reference: the template's own Model, unpacked."
                          confidence:
                            description: "The confidence at which the sample must show minAgreement. Default: 0.95."
                            type: number
                            minimum: 0.5
                            maximum: 0.9999
                          fields:
                            description: "The properties of output.schema to compare. Default: all of them."
                            minItems: 1
                            maxItems: 256
                            type: array
                            items:
                              type: string
                              minLength: 1
                              maxLength: 256
                          models:
                            description: Cheaper Models to try. Packing is always tried.
                            maxItems: 16
                            type: array
                            items:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          embeddingModel:
                            description: An Embeddings Model. If it is set, a classifier that is trained on reference outputs is also tried.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          judge:
                            description: A Model that decides whether two free-text values agree.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          runId:
                            description: Change it to discard the stored decision and test again.
                            type: string
                            maxLength: 63
                      as:
                        description: Nest the output fields under this one column.
                        type: string
                        minLength: 1
                        maxLength: 256
                      explode:
                        description: An array field of the output. The result has one row per element.
                        type: string
                        minLength: 1
                        maxLength: 256
                      sql:
                        description: One SELECT statement over DataTables and earlier steps.
                        type: string
                        minLength: 1
                        maxLength: 65536
                      split:
                        description: Cut a text column of forEach into one row per chunk, with no model request.
                        type: object
                        required:
                          - column
                        x-kubernetes-validations:
                          - rule: has(self.headings) || has(self.maxTokens)
                            message: set headings, maxTokens or both
                          - rule: "!has(self.overlapTokens) || self.overlapTokens * 2 <= (has(self.maxTokens) ? self.maxTokens : 0)"
                            message: overlapTokens can be at most half of maxTokens
                        properties:
                          column:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The text column. In the result it holds the chunk's text.
                          headings:
                            description: The lines that start a section, outermost first. A heading resets those listed after it.
                            minItems: 1
                            maxItems: 8
                            type: array
                            items:
                              type: object
                              required:
                                - name
                                - pattern
                              properties:
                                name:
                                  type: string
                                  minLength: 1
                                  maxLength: 256
                                  description: The column that holds the pattern's first group, or else its whole match.
                                pattern:
                                  type: string
                                  minLength: 1
                                  maxLength: 1024
                                  description: An RE2 regular expression that is matched against each line.
                          maxTokens:
                            description: The maximum size of a chunk, at 4 bytes per token. Longer sections are cut at paragraphs, then sentences.
                            type: integer
                            minimum: 4
                            maximum: 4000000
                          overlapTokens:
                            description: "How much of the previous chunk's end is repeated when a section is cut. Default: 0."
                            type: integer
                            minimum: 0
                            maximum: 2000000
                      match:
                        description: Find each row's most similar rows, with no model request.
                        type: object
                        required:
                          - left
                          - columns
                        x-kubernetes-validations:
                          - rule: "!has(self.rightColumns) || has(self.right)"
                            message: rightColumns needs right
                          - rule: "!has(self.rightColumns) || size(self.rightColumns) == size(self.columns)"
                            message: rightColumns must have as many names as columns
                        properties:
                          left:
                            type: string
                            minLength: 1
                            maxLength: 253
                            description: The DataTable or earlier step whose rows need candidates.
                          right:
                            description: The DataTable or earlier step to search. Without it, left is searched and each pair appears once.
                            type: string
                            minLength: 1
                            maxLength: 253
                          columns:
                            minItems: 1
                            maxItems: 16
                            type: array
                            description: "The columns to compare: text by character n-grams, and vectors by cosine."
                            items:
                              type: string
                              minLength: 1
                              maxLength: 256
                          rightColumns:
                            description: The names of those columns in right, in the same order, if they differ.
                            minItems: 1
                            maxItems: 16
                            type: array
                            items:
                              type: string
                              minLength: 1
                              maxLength: 256
                          topK:
                            description: "The maximum number of candidates per left row. Default: 5."
                            type: integer
                            minimum: 1
                            maximum: 100
                          minScore:
                            description: Omit candidates with a lower score. Equal rows score 1.
                            type: number
                            minimum: -1
                            maximum: 1
                      cluster:
                        description: Group rows by pairs or by k-means, with no model request.
                        type: object
                        required:
                          - from
                        x-kubernetes-validations:
                          - rule: "[has(self.pairs), has(self.columns)].filter(set, set).size() == 1"
                            message: set exactly one of pairs, columns
                          - rule: "!has(self.pairs) || has(self.key)"
                            message: pairs needs key
                          - rule: "!has(self.key) || has(self.pairs)"
                            message: key needs pairs
                          - rule: "!has(self.columns) || has(self.count)"
                            message: columns needs count
                          - rule: "!has(self.count) || has(self.columns)"
                            message: count needs columns
                        properties:
                          from:
                            type: string
                            minLength: 1
                            maxLength: 253
                            description: The DataTable or earlier step whose rows get the column `cluster`.
                          pairs:
                            description: A DataTable or earlier step with the columns left_KEY and right_KEY. Each row joins two clusters.
                            type: string
                            minLength: 1
                            maxLength: 253
                          key:
                            description: The unique column of from. A cluster's id is its smallest key.
                            type: string
                            minLength: 1
                            maxLength: 256
                          columns:
                            description: Vector columns to group by k-means, instead of by pairs.
                            minItems: 1
                            maxItems: 16
                            type: array
                            items:
                              type: string
                              minLength: 1
                              maxLength: 256
                          count:
                            description: The maximum number of k-means clusters, numbered from 0.
                            type: integer
                            minimum: 1
                            maximum: 1000
                      failedInputs:
                        description: "How to handle a failed input row of a group or query. Skip omits the row and counts it. Default: Fail."
                        type: string
                        enum:
                          - Fail
                          - Skip
                task:
                  description: A task in natural language, which a manager model plans.
                  type: object
                  required:
                    - prompt
                    - manager
                  properties:
                    prompt:
                      type: string
                      minLength: 1
                      maxLength: 16384
                      description: The task, in natural language.
                    manager:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      description: The Model that plans the task. It must support tool calls.
                    models:
                      default: []
                      description: "The Models that may run subtasks. Default: the manager model."
                      maxItems: 16
                      type: array
                      items:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    tables:
                      default: []
                      description: The DataTables that the manager model may read.
                      maxItems: 64
                      type: array
                      items:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    capabilities:
                      description: The Capabilities that the manager model may assign to subtasks.
                      maxItems: 32
                      type: array
                      items:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    cellValues:
                      default: Shown
                      description: Whether the manager model may see cells and outputs. With Withheld it sees only names, types and counts.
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
                    optimize:
                      description: Lets the manager model optimize steps, at this target. Without it, no planned step is optimized.
                      type: object
                      required:
                        - minAgreement
                      properties:
                        minAgreement:
                          type: number
                          minimum: 0.5
                          maximum: 0.999
                          description: "The share of rows whose output must agree with the reference: the template's own Model, unpacked."
                        confidence:
                          description: "The confidence at which the sample must show minAgreement. Default: 0.95."
                          type: number
                          minimum: 0.5
                          maximum: 0.9999
                        judge:
                          description: A Model that decides whether two free-text values agree.
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    maxRowsPerRequest:
                      description: "The largest rowsPerRequest that the manager model may set, with no test. Default: 1."
                      type: integer
                      minimum: 1
                      maximum: 200
                    maxRounds:
                      default: 8
                      description: The maximum number of planning rounds.
                      type: integer
                      minimum: 1
                      maximum: 50
                    maxToolCalls:
                      default: 48
                      description: The maximum number of tool calls in one round.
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
                        description: "The step that produces the rows. Default: the last step. With a task, the manager model selects it."
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_]*$
                      columns:
                        description: The columns to keep, including in error rows.
                        minItems: 1
                        maxItems: 1000
                        type: array
                        items:
                          type: string
                          minLength: 1
                          maxLength: 256
                      contract:
                        description: Conditions that must be satisfied before any output is published.
                        type: object
                        properties:
                          rows:
                            description: The exact number of rows.
                            type: integer
                            minimum: 0
                          rowsMatch:
                            description: The row count must equal that of this DataTable or step. Tolerated failures are included.
                            type: string
                            minLength: 1
                            maxLength: 253
                          unique:
                            description: Columns whose combined values must be unique.
                            minItems: 1
                            maxItems: 32
                            type: array
                            items:
                              type: string
                              minLength: 1
                              maxLength: 256
                          schema:
                            description: A JSON Schema that every row must satisfy.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          checks:
                            description: Checks written in SQL.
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
                                  description: The name under which violations are reported.
                                sql:
                                  type: string
                                  minLength: 1
                                  maxLength: 65536
                                  description: A SELECT over `output`, DataTables and steps. Any row it returns is a violation.
                      export:
                        description: Also write the rows to a file, atomically.
                        type: object
                        x-kubernetes-validations:
                          - rule: "[has(self.s3), has(self.volume), has(self.postgres)].filter(set, set).size() == 1"
                            message: set exactly one of s3, volume, postgres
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
                                description: The bucket's name.
                              key:
                                type: string
                                minLength: 1
                                maxLength: 1024
                                description: An object key. A source also accepts a glob, or a prefix that ends in "/".
                              endpoint:
                                description: "The URL of an S3-compatible server. Default: AWS."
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
                                description: A ServiceAccount with a workload identity, as an alternative to secretName.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                              network:
                                type: object
                                description: The destinations that pods may connect to, in addition to the URL's own host.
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
                                description: A path within the volume. A source also accepts a glob or a directory.
                          postgres:
                            description: The database table to write, in one transaction.
                            type: object
                            required:
                              - secretName
                              - table
                              - mode
                            x-kubernetes-validations:
                              - rule: self.mode != 'Upsert' || has(self.keyColumns)
                                message: mode Upsert needs keyColumns
                            properties:
                              secretName:
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                                description: A Secret with the connection string, and optionally a CA certificate in ca.crt.
                              secretKey:
                                default: DATABASE_URL
                                description: The Secret's key that holds the connection string, such as postgresql://USER:PASSWORD@HOST/DATABASE.
                                type: string
                                maxLength: 253
                                pattern: ^\w[\w.-]*$
                              host:
                                description: "In a cluster: the connection string's host, which the pod's NetworkPolicy then allows. Default: any public address."
                                type: string
                                maxLength: 253
                                pattern: ^([A-Za-z0-9]([-A-Za-z0-9.]*[A-Za-z0-9])?|[0-9A-Fa-f:]+)$
                              port:
                                default: 5432
                                description: "In a cluster: the port that the pod's NetworkPolicy allows."
                                type: integer
                                minimum: 1
                                maximum: 65535
                              network:
                                type: object
                                description: The destinations that pods may connect to, in addition to the URL's own host.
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
                              schema:
                                description: "The table's schema. Default: from the role's search_path."
                                type: string
                                minLength: 1
                                maxLength: 63
                              table:
                                type: string
                                minLength: 1
                                maxLength: 63
                                description: The exact name of the table, which is created if it does not exist.
                              mode:
                                type: string
                                enum:
                                  - Replace
                                  - Upsert
                                description: Replace deletes the table's rows first. Upsert updates the rows whose key matches, and inserts the others.
                              keyColumns:
                                description: The columns that identify a row. They become the primary key of a new table.
                                minItems: 1
                                maxItems: 32
                                type: array
                                items:
                                  type: string
                                  minLength: 1
                                  maxLength: 256
                          format:
                            description: "The file format. Default: inferred from the file's extension, or else jsonl."
                            type: string
                            enum:
                              - jsonl
                              - csv
                              - parquet
                              - xlsx
                          spreadsheetSafe:
                            default: true
                            description: "CSV: prefix an apostrophe to text that a spreadsheet would evaluate as a formula."
                            type: boolean
                budget:
                  description: The maximum spend of one run. An exhausted budget pauses the run until you raise it.
                  type: object
                  properties:
                    tokens:
                      description: The maximum input and output tokens, combined.
                      type: integer
                      minimum: 0
                    cost:
                      description: The maximum cost, in the currency of the Models' pricing.
                      type: number
                      minimum: 0
                    subtasks:
                      description: The maximum number of subtasks that are executed. Reused subtasks do not count.
                      type: integer
                      minimum: 0
                tolerateFailures:
                  default: 0
                  description: The number of subtasks that may fail without failing the job.
                  type: integer
                  minimum: 0
                sample:
                  description: Run only this many rows, publish nothing, and estimate the cost of the full run.
                  type: integer
                  minimum: 1
                  maximum: 1000
                serviceTier:
                  description: "The provider's service tier. Flex and Batch are slower and cost less. Default: Standard."
                  type: string
                  enum:
                    - Standard
                    - Flex
                    - Batch
                workers:
                  default: 1
                  description: The number of worker pods.
                  type: integer
                  minimum: 1
                  maximum: 256
                resources:
                  description: Overrides of the chart's pods.resources, up to its caps.cpu and caps.memory. A change replaces the pods and continues the run.
                  type: object
                  properties:
                    manager:
                      description: The resources of the manager pod, which also runs SQL steps.
                      type: object
                      properties:
                        requests:
                          description: The resources that Kubernetes reserves for the pod.
                          type: object
                          properties:
                            cpu:
                              description: A CPU quantity as a string, such as "2" or 500m.
                              type: string
                              maxLength: 16
                              pattern: ^([1-9][0-9]*(m|\.[0-9]+)?|0\.[0-9]{0,2}[1-9][0-9]*)$
                            memory:
                              description: A memory quantity, such as 512Mi or 2Gi.
                              type: string
                              maxLength: 16
                              pattern: ^[1-9][0-9]*(\.[0-9]+)?[MGT]i?$
                        limits:
                          description: The maximum resources that the pod may use.
                          type: object
                          properties:
                            cpu:
                              description: A CPU quantity as a string, such as "2" or 500m.
                              type: string
                              maxLength: 16
                              pattern: ^([1-9][0-9]*(m|\.[0-9]+)?|0\.[0-9]{0,2}[1-9][0-9]*)$
                            memory:
                              description: A memory quantity, such as 512Mi or 2Gi.
                              type: string
                              maxLength: 16
                              pattern: ^[1-9][0-9]*(\.[0-9]+)?[MGT]i?$
                    worker:
                      description: The resources of each worker pod.
                      type: object
                      properties:
                        requests:
                          description: The resources that Kubernetes reserves for the pod.
                          type: object
                          properties:
                            cpu:
                              description: A CPU quantity as a string, such as "2" or 500m.
                              type: string
                              maxLength: 16
                              pattern: ^([1-9][0-9]*(m|\.[0-9]+)?|0\.[0-9]{0,2}[1-9][0-9]*)$
                            memory:
                              description: A memory quantity, such as 512Mi or 2Gi.
                              type: string
                              maxLength: 16
                              pattern: ^[1-9][0-9]*(\.[0-9]+)?[MGT]i?$
                        limits:
                          description: The maximum resources that the pod may use.
                          type: object
                          properties:
                            cpu:
                              description: A CPU quantity as a string, such as "2" or 500m.
                              type: string
                              maxLength: 16
                              pattern: ^([1-9][0-9]*(m|\.[0-9]+)?|0\.[0-9]{0,2}[1-9][0-9]*)$
                            memory:
                              description: A memory quantity, such as 512Mi or 2Gi.
                              type: string
                              maxLength: 16
                              pattern: ^[1-9][0-9]*(\.[0-9]+)?[MGT]i?$
                sandboxes:
                  description: "The maximum number of concurrent sandboxes. Default: 16."
                  type: integer
                  minimum: 1
                  maximum: 256
                suspend:
                  default: false
                  description: Start no new model requests while this is true.
                  type: boolean
                schedule:
                  description: A cron expression. Each tick reloads the sources and starts a run.
                  type: string
                  maxLength: 128
                timeZone:
                  default: UTC
                  description: The schedule's IANA time zone.
                  type: string
                  maxLength: 64
                runId:
                  description: Change it to start a new run. Cached responses are reused.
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
                run:
                  description: The id of the current run.
                  type: string
                runNumber:
                  description: The number of runs that have started.
                  type: integer
                  minimum: 0
                workHash:
                  description: A hash of the spec fields that define the run's work, used to detect edits.
                  type: string
                inputsHash:
                  description: A hash of the tables, templates and Models in the run's snapshot.
                  type: string
                startTime:
                  description: The time at which the run started.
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
                  description: The run's progress.
                  properties:
                    expanded:
                      type: integer
                      minimum: 0
                      description: "Subtasks known so far: succeeded + failed + pending."
                    succeeded:
                      type: integer
                      minimum: 0
                      description: Subtasks with a committed output.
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
                      description: Succeeded subtasks that reused an earlier response at no cost.
                    skipped:
                      type: integer
                      minimum: 0
                      description: Failed input rows that were skipped.
                    total:
                      type: integer
                      minimum: 0
                      description: The expected total number of subtasks. It can change as steps finish.
                    steps:
                      type: array
                      description: The counts and usage by step.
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
                            description: Subtasks with a committed output.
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
                            description: Succeeded subtasks that reused an earlier response at no cost.
                          skipped:
                            type: integer
                            minimum: 0
                            description: Failed input rows that were skipped.
                          total:
                            type: integer
                            minimum: 0
                            description: The expected total number of subtasks. It can change as steps finish.
                          name:
                            type: string
                            description: The step's name.
                          optimization:
                            type: object
                            required:
                              - outcome
                              - message
                              - unit
                            description: The state of a step with optimize.
                            properties:
                              outcome:
                                type: string
                                enum:
                                  - Testing
                                  - Passed
                                  - Reused
                                  - Drifted
                                  - Refused
                                  - NoSaving
                                  - TooFewRows
                                description: With Passed and Reused the cheaper plan runs, and otherwise the reference.
                              message:
                                type: string
                                description: The decision and its evidence.
                              plan:
                                description: The plan that passed the test.
                                type: string
                              planRows:
                                description: The subtasks whose output came from that plan.
                                type: integer
                                minimum: 0
                              trainingRows:
                                description: The rows on whose reference output the latest test trained a classifier.
                                type: integer
                                minimum: 0
                              unit:
                                type: string
                                enum:
                                  - Cost
                                  - Tokens
                                description: The unit of every price. It is Tokens if the reference has no pricing.
                              referencePrice:
                                description: The reference's measured price of 1,000 rows.
                                type: number
                              testPrice:
                                description: What this run's test or audit added to the bill.
                                type: number
                              saving:
                                description: This run's estimated saving against the reference, after testPrice. It can be negative.
                                type: number
                              candidates:
                                description: The plans of the latest test, cheapest first.
                                type: array
                                items:
                                  type: object
                                  required:
                                    - name
                                    - outcome
                                    - price
                                    - rows
                                  properties:
                                    name:
                                      type: string
                                      description: The plan, as MODEL/ROWS_PER_REQUEST, MODEL/classifier or MODEL/strict-classifier.
                                    outcome:
                                      type: string
                                      enum:
                                        - Passed
                                        - BelowTarget
                                        - LostClass
                                        - Inconclusive
                                        - NoSaving
                                        - NotTested
                                      description: The result of its test.
                                    price:
                                      type: number
                                      description: The price of 1,000 rows. It is measured if the plan was tested, and otherwise estimated.
                                    rows:
                                      type: integer
                                      minimum: 0
                                      description: The sampled rows on which it was compared with the reference.
                                    agreement:
                                      description: The share of those rows on which it agrees with the reference.
                                      type: number
                                    bound:
                                      description: The lower confidence bound on its agreement over all rows.
                                      type: number
                                    lostClass:
                                      description: A class that it misses more often than it matches.
                                      type: string
                                    failure:
                                      description: Its most frequent failure on the sampled rows.
                                      type: object
                                      required:
                                        - reason
                                        - count
                                      properties:
                                        reason:
                                          type: string
                                          description: The reason, as in an error row.
                                        count:
                                          type: integer
                                          minimum: 0
                                          description: The sampled rows that failed with it.
                              classes:
                                description: The agreement of up to 100 classes, lowest first, for the plan that passed or else the first tested.
                                type: array
                                items:
                                  type: object
                                  required:
                                    - name
                                    - rows
                                    - agreeing
                                  properties:
                                    name:
                                      type: string
                                      description: A field and one of the values that output.schema lists for it.
                                    rows:
                                      type: integer
                                      minimum: 0
                                      description: The sampled rows to which the reference gave this class.
                                    agreeing:
                                      type: integer
                                      minimum: 0
                                      description: How many of those rows the plan gave the same class.
                              audit:
                                description: The audit of a reused plan.
                                type: object
                                required:
                                  - newRows
                                  - rows
                                  - agreeing
                                properties:
                                  newRows:
                                    type: integer
                                    minimum: 0
                                    description: The subtasks that had no cached output.
                                  rows:
                                    type: integer
                                    minimum: 0
                                    description: How many of them were compared with the reference.
                                  agreeing:
                                    type: integer
                                    minimum: 0
                                    description: How many of those agree.
                          usage:
                            description: The step's part of usage, including failed attempts, helpers and graph nodes.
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
                                description: Input (prompt) tokens.
                              cachedInputTokens:
                                description: The input tokens that were read from the provider's prompt cache, if any.
                                type: integer
                                minimum: 0
                              outputTokens:
                                type: integer
                                minimum: 0
                                description: Output tokens, including reasoning tokens.
                              cost:
                                type: number
                                description: The cost of the tokens, for Models with pricing.
                          models:
                            description: The succeeded subtasks by Model, if the template has fallbackModels.
                            type: array
                            items:
                              type: object
                              required:
                                - name
                                - succeeded
                              properties:
                                name:
                                  type: string
                                  description: The Model's name.
                                succeeded:
                                  type: integer
                                  minimum: 0
                                  description: The succeeded subtasks whose output it produced, including reused ones.
                                lastFailure:
                                  description: Why a subtask last moved from this Model to a later one.
                                  type: object
                                  required:
                                    - reason
                                    - message
                                  properties:
                                    reason:
                                      type: string
                                      description: The cause, as a CamelCase identifier.
                                    message:
                                      type: string
                                      description: What happened.
                    models:
                      description: The usage by Model. The entries add up to usage and unconfirmed.
                      type: array
                      items:
                        type: object
                        required:
                          - usage
                          - unconfirmed
                        properties:
                          name:
                            description: The Model's name. Absent if it is unknown, as for the budget that a crashed manager had reserved.
                            type: string
                          usage:
                            type: object
                            required:
                              - calls
                              - inputTokens
                              - outputTokens
                              - cost
                            description: The Model's part of usage.
                            properties:
                              calls:
                                type: integer
                                minimum: 0
                                description: Requests that the endpoint accepted, retries included.
                              inputTokens:
                                type: integer
                                minimum: 0
                                description: Input (prompt) tokens.
                              cachedInputTokens:
                                description: The input tokens that were read from the provider's prompt cache, if any.
                                type: integer
                                minimum: 0
                              outputTokens:
                                type: integer
                                minimum: 0
                                description: Output tokens, including reasoning tokens.
                              cost:
                                type: number
                                description: The cost of the tokens, for Models with pricing.
                          unconfirmed:
                            type: object
                            required:
                              - tokens
                              - cost
                            description: The Model's part of unconfirmed.
                            properties:
                              tokens:
                                type: integer
                                minimum: 0
                                description: The worst-case token count.
                              cost:
                                type: number
                                description: The worst-case cost.
                    usage:
                      type: object
                      required:
                        - calls
                        - inputTokens
                        - outputTokens
                        - cost
                      description: The run's usage so far.
                      properties:
                        calls:
                          type: integer
                          minimum: 0
                          description: Requests that the endpoint accepted, retries included.
                        inputTokens:
                          type: integer
                          minimum: 0
                          description: Input (prompt) tokens.
                        cachedInputTokens:
                          description: The input tokens that were read from the provider's prompt cache, if any.
                          type: integer
                          minimum: 0
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Output tokens, including reasoning tokens.
                        cost:
                          type: number
                          description: The cost of the tokens, for Models with pricing.
                    otherUsage:
                      description: The part of usage that is in neither steps nor manager, such as that of steps that a plan has dropped.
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
                          description: Input (prompt) tokens.
                        cachedInputTokens:
                          description: The input tokens that were read from the provider's prompt cache, if any.
                          type: integer
                          minimum: 0
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Output tokens, including reasoning tokens.
                        cost:
                          type: number
                          description: The cost of the tokens, for Models with pricing.
                    unconfirmed:
                      type: object
                      required:
                        - tokens
                        - cost
                      description: The worst-case usage of requests that reported none. It counts against the budget.
                      properties:
                        tokens:
                          type: integer
                          minimum: 0
                          description: The worst-case token count.
                        cost:
                          type: number
                          description: The worst-case cost.
                    retries:
                      type: integer
                      minimum: 0
                      description: Failed attempts that were retried, since the manager pod started.
                    throttled:
                      type: integer
                      minimum: 0
                      description: Requests that the endpoint rejected with a rate limit, since the manager pod started.
                    batches:
                      description: At the Batch tier, the unfinished and the latest batches, at most 20.
                      type: array
                      items:
                        type: object
                        required:
                          - step
                          - model
                          - phase
                          - createTime
                          - requests
                          - succeeded
                          - failed
                        properties:
                          id:
                            description: The provider's id of the batch, once it is known.
                            type: string
                          step:
                            type: string
                            description: The step whose requests it holds.
                          model:
                            type: string
                            description: The Model's name.
                          phase:
                            type: string
                            enum:
                              - Creating
                              - Validating
                              - Running
                              - Canceling
                              - Collecting
                              - Deleting
                              - Done
                            description: The batch's phase. Done means that its results are stored and its files deleted at the provider.
                          createTime:
                            type: string
                            description: The time at which the batch was recorded.
                          requests:
                            type: integer
                            minimum: 0
                            description: The number of requests in the batch.
                          succeeded:
                            type: integer
                            minimum: 0
                            description: The requests that the provider reports as succeeded.
                          failed:
                            type: integer
                            minimum: 0
                            description: The requests that the provider reports as failed.
                    secondsLeft:
                      description: The estimated remaining time, at the recent rate.
                      type: integer
                      minimum: 0
                    manager:
                      description: The planning progress of a job with a task.
                      type: object
                      required:
                        - round
                        - phase
                        - calls
                      properties:
                        round:
                          type: integer
                          minimum: 0
                          description: The current planning round.
                        phase:
                          type: string
                          enum:
                            - Explore
                            - Report
                            - Trial
                            - Validate
                            - Approval
                            - Run
                          description: The current phase of the round.
                        calls:
                          type: integer
                          minimum: 0
                          description: Requests to the manager model in this run.
                        usage:
                          description: The part of the run's usage that was spent on planning.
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
                              description: Input (prompt) tokens.
                            cachedInputTokens:
                              description: The input tokens that were read from the provider's prompt cache, if any.
                              type: integer
                              minimum: 0
                            outputTokens:
                              type: integer
                              minimum: 0
                              description: Output tokens, including reasoning tokens.
                            cost:
                              type: number
                              description: The cost of the tokens, for Models with pricing.
                        plan:
                          description: The id of the plan that runs or awaits approval.
                          type: string
                    stage:
                      description: The current stage of an optimization.
                      type: string
                    projected:
                      description: The estimated usage of the full run. Set after a sample or a trial, and before an optimization.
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
                          description: Input (prompt) tokens.
                        cachedInputTokens:
                          description: The input tokens that were read from the provider's prompt cache, if any.
                          type: integer
                          minimum: 0
                        outputTokens:
                          type: integer
                          minimum: 0
                          description: Output tokens, including reasoning tokens.
                        cost:
                          type: number
                          description: The cost of the tokens, for Models with pricing.
                        savings:
                          description: The effect of each feature while the others are unchanged. The entries do not add up.
                          type: array
                          items:
                            type: object
                            required:
                              - feature
                              - applied
                              - tokens
                              - cost
                            properties:
                              feature:
                                type: string
                                enum:
                                  - Packing
                                  - PromptCaching
                                  - ServiceTier
                                  - CheaperPlan
                                description: What causes the saving.
                              applied:
                                type: boolean
                                description: Whether the estimate includes it. If not, it is possible in addition.
                              tokens:
                                type: integer
                                description: The tokens that it saves. Negative if it adds tokens.
                              cost:
                                type: number
                                description: The cost that it saves. Negative if it adds cost.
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
                      description: The outcome. Invalid means that the run failed before any model request.
                    reason:
                      type: string
                      description: The cause, as a CamelCase identifier.
                    message:
                      type: string
                      description: What happened and what to do next.
                    time:
                      type: string
                      description: The time at which the run ended.
                yielded:
                  description: Set while the run is suspended, stalled or waiting for batches, and its pods are released.
                  type: object
                  required:
                    - reason
                    - terms
                  properties:
                    reason:
                      type: string
                      description: The reason that the run could not progress.
                    terms:
                      type: string
                      description: A hash of the settings whose edit can end the stall. The job restarts when it changes.
                    retryTime:
                      description: The time at which the pods restart to check whether the error has cleared.
                      type: string
                canceling:
                  description: Set while the run cancels its batches, before a new run replaces it or the job is deleted.
                  type: object
                  required:
                    - since
                  properties:
                    since:
                      type: string
                      description: The time at which the run was stopped.
                    isAbandoned:
                      description: Set if the batches could not be canceled in time.
                      type: boolean
                reloading:
                  description: The sources that are being reloaded before the next scheduled run.
                  type: object
                  required:
                    - since
                    - tables
                  properties:
                    since:
                      type: string
                      description: The time at which the schedule requested the reload.
                    tables:
                      type: array
                      description: The DataTables to reload.
                      items:
                        type: string
