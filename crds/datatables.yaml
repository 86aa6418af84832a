# Generated from operator/api by `node hack/generate.ts`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: datatables.apwa.dev
spec:
  group: apwa.dev
  scope: Namespaced
  names:
    kind: DataTable
    plural: datatables
    singular: datatable
    shortNames:
      - dt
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
        - name: Rows
          type: integer
          jsonPath: .status.rows
        - name: Digest
          type: string
          jsonPath: .status.digest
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
          description: "A name for an immutable table version: loaded from a source, derived by SQL or published by a job."
          required:
            - spec
          properties:
            spec:
              description: The desired state.
              type: object
              x-kubernetes-validations:
                - rule: "[has(self.source), has(self.derive)].filter(set, set).size() == 1"
                  message: set exactly one of source, derive
              properties:
                source:
                  description: The source of the rows.
                  type: object
                  x-kubernetes-validations:
                    - rule: "[has(self.inline), has(self.configMap), has(self.url), has(self.s3), has(self.volume), has(self.postgres), has(self.stored)].filter(set, set).size() == 1"
                      message: set exactly one of inline, configMap, url, s3, volume, postgres, stored
                  properties:
                    inline:
                      description: The rows, written in the manifest.
                      maxItems: 10000
                      type: array
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    configMap:
                      description: Files in a ConfigMap.
                      type: object
                      required:
                        - name
                      properties:
                        name:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: The ConfigMap, in the same namespace.
                        key:
                          default: "*"
                          description: A key or a glob over keys.
                          type: string
                          minLength: 1
                          maxLength: 253
                    url:
                      description: The URL of one file to download.
                      type: string
                      maxLength: 2048
                      pattern: ^https?:\/\/[^\s/@]+(\/\S*)?$
                    s3:
                      description: Objects in a bucket.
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
                      description: Files on a volume.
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
                      description: The result of a query on a PostgreSQL server.
                      type: object
                      required:
                        - secretName
                        - query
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
                        query:
                          type: string
                          minLength: 1
                          maxLength: 65536
                          description: One SELECT statement in the PostgreSQL dialect. It runs in a read-only transaction.
                    stored:
                      description: A version that is already in the store. `apwa table push` and jobs write this.
                      type: object
                      required:
                        - digest
                      properties:
                        digest:
                          type: string
                          pattern: ^sha256:[0-9a-f]{64}$
                          description: The digest of the table version.
                format:
                  description: How to parse the source's files.
                  default: {}
                  type: object
                  properties:
                    type:
                      description: "The file format. Default: inferred from the file's extension. A .zip, .gz or .zst file is decompressed."
                      type: string
                      enum:
                        - csv
                        - tsv
                        - json
                        - jsonl
                        - parquet
                        - xlsx
                        - text
                        - document
                    entries:
                      description: "ZIP: a glob over the paths in the archive, such as **/*.csv. Default: every file that is not hidden."
                      type: string
                      minLength: 1
                      maxLength: 1024
                    sheet:
                      description: "Workbook: the name of the sheet to read. Default: the only visible sheet that is not empty."
                      type: string
                      minLength: 1
                      maxLength: 255
                    encoding:
                      default: utf-8
                      description: The text encoding, such as windows-1252 or utf-16le. A byte order mark overrides it.
                      type: string
                      maxLength: 32
                    invalidBytes:
                      default: Error
                      description: How to handle bytes that are invalid in the encoding. Replace substitutes U+FFFD.
                      type: string
                      enum:
                        - Error
                        - Replace
                    delimiter:
                      description: "CSV: the field delimiter. Default: detected from the header."
                      type: string
                      minLength: 1
                      maxLength: 1
                    skipLines:
                      description: "CSV and workbook: the number of lines to skip before the header. Default: a title followed by an empty line is skipped, and any other title is an error."
                      type: integer
                      minimum: 0
                    unitsRow:
                      description: "CSV and workbook: whether to omit or load a first row that looks like units. Default: it is an error."
                      type: string
                      enum:
                        - Skip
                        - Keep
                    totalsRow:
                      description: "CSV and workbook: whether to omit or load a last row that looks like totals. Default: it is an error."
                      type: string
                      enum:
                        - Skip
                        - Keep
                    quoting:
                      description: "CSV: Standard quotes cells as RFC 4180 does, and None reads every quote as text. Default: Standard, but a quoted cell that seems to contain other rows is an error."
                      type: string
                      enum:
                        - Standard
                        - None
                    raggedRows:
                      default: Error
                      description: "CSV: how to handle a row whose cell count differs from the header's. Pad adds empty cells or columns."
                      type: string
                      enum:
                        - Error
                        - Pad
                    recordsAt:
                      description: "JSON: the path of keys to the rows, such as [data]."
                      maxItems: 16
                      type: array
                      items:
                        type: string
                        minLength: 1
                        maxLength: 256
                    keyColumns:
                      description: "JSON: a column name for the keys at each level of objects that encloses the rows. Default for an object: [id]."
                      maxItems: 16
                      type: array
                      items:
                        type: string
                        minLength: 1
                        maxLength: 256
                    split:
                      default: file
                      description: "Text and documents: whether each file, page or paragraph becomes a row."
                      type: string
                      enum:
                        - file
                        - page
                        - paragraph
                    images:
                      description: "Documents: add the column `image`, with each rendered PDF page or image file. Default: false."
                      type: boolean
                    unreadableFiles:
                      description: "Documents: how to handle a file that is encrypted, broken or over a limit. Skip omits and counts it. Default: Error."
                      type: string
                      enum:
                        - Error
                        - Skip
                columns:
                  description: Declared column types. Undeclared CSV columns are text.
                  maxItems: 1000
                  type: array
                  items:
                    type: object
                    required:
                      - name
                      - type
                    properties:
                      name:
                        type: string
                        minLength: 1
                        maxLength: 256
                        description: The name of a column in the source.
                      type:
                        type: string
                        enum:
                          - string
                          - integer
                          - number
                          - boolean
                          - date
                          - timestamp
                          - json
                        description: The type that its cells are converted to.
                      pattern:
                        description: "The format of dates or timestamps, such as %d/%m/%Y. Default: ISO 8601."
                        type: string
                        maxLength: 64
                      decimalMark:
                        description: The decimal separator. When it is set, the other character is accepted as a thousands separator.
                        type: string
                        enum:
                          - "."
                          - ","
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
                derive:
                  description: Computes the table from other DataTables.
                  type: object
                  required:
                    - from
                    - sql
                  properties:
                    from:
                      minItems: 1
                      maxItems: 32
                      type: array
                      description: The DataTables that the query may read.
                      items:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    sql:
                      type: string
                      minLength: 1
                      maxLength: 65536
                      description: One SELECT statement in the DuckDB dialect.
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
                digest:
                  description: The digest of the current version.
                  type: string
                rows:
                  description: The row count of the current version.
                  type: integer
                  minimum: 0
                columns:
                  description: The first 100 columns of the current version.
                  type: array
                  items:
                    type: object
                    required:
                      - name
                      - type
                    properties:
                      name:
                        type: string
                        description: The column's name.
                      type:
                        type: string
                        description: The column's SQL type, such as VARCHAR, BIGINT, DOUBLE, BOOLEAN or JSON.
                lineage:
                  description: The origin of the current version.
                  type: object
                  properties:
                    inputs:
                      description: The table versions that the query read.
                      type: array
                      items:
                        type: object
                        required:
                          - name
                          - digest
                        properties:
                          name:
                            type: string
                            description: The input DataTable's name.
                          digest:
                            type: string
                            description: The digest of the version that was read.
                    job:
                      description: The AgentJob that published the table.
                      type: string
                    run:
                      description: The id of the run that published the table.
                      type: string
                omissions:
                  description: The files and pages that the current version lacks.
                  type: object
                  required:
                    - skippedFileCount
                    - skippedFiles
                    - pagesWithoutText
                  properties:
                    skippedFileCount:
                      type: integer
                      minimum: 0
                      description: The number of unreadable files that were skipped.
                    skippedFiles:
                      maxItems: 20
                      type: array
                      description: The first 20 skipped files.
                      items:
                        type: object
                        required:
                          - name
                          - reason
                        properties:
                          name:
                            type: string
                            maxLength: 1024
                            description: The file's name.
                          reason:
                            type: string
                            maxLength: 64
                            description: The reason for which it was skipped.
                    pagesWithoutText:
                      type: integer
                      minimum: 0
                      description: The number of pages that have no text layer and were loaded without an image.
                loaded:
                  description: The id of the load that produced the current version.
                  type: string
                loading:
                  description: The id of a load that has not succeeded yet.
                  type: string
                reloadRequested:
                  description: The time at which a schedule last requested a reload of the source.
                  type: string
