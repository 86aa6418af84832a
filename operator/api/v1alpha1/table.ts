import { z } from 'zod';
import { documentFormatFields, omissions } from './documents.ts';
import {
  columnName,
  count,
  freeFormObject,
  httpURL,
  network,
  objectName,
  requireExactlyOne,
  sqlText,
  withRules,
} from './fields.ts';
import { baseStatus } from './status.ts';

export const column = z.object({
  name: z.string().describe("The column's name."),
  type: z.string().describe("The column's SQL type, such as VARCHAR, BIGINT, DOUBLE, BOOLEAN or JSON."),
});
export type Column = z.output<typeof column>;

export const digest = z.string().regex(/^sha256:[0-9a-f]{64}$/);

/** One immutable version of a table. The digest covers the columns and the rows in order, and nothing else. */
export const tableVersion = z.object({ digest, rows: count, columns: z.array(column) });
export type TableVersion = z.output<typeof tableVersion>;

export const s3Location = z.strictObject({
  bucket: z.string().min(3).max(63).describe("The bucket's name."),
  key: z
    .string()
    .min(1)
    .max(1024)
    .describe('An object key. A source also accepts a glob, or a prefix that ends in "/".'),
  endpoint: httpURL.optional().describe('The URL of an S3-compatible server. Default: AWS.'),
  region: z.string().max(64).default('us-east-1').describe("The bucket's region."),
  secretName: objectName.optional().describe('A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.'),
  serviceAccountName: objectName
    .optional()
    .describe('A ServiceAccount with a workload identity, as an alternative to secretName.'),
  network: network.optional(),
});
export type S3Location = z.output<typeof s3Location>;

export const volumeLocation = z.strictObject({
  claimName: objectName.describe('A PersistentVolumeClaim in the same namespace.'),
  path: z.string().min(1).max(1024).describe('A path within the volume. A source also accepts a glob or a directory.'),
});

export const POSTGRES_CA_KEY = 'ca.crt';

const postgresConnection = {
  secretName: objectName.describe('A Secret with the connection string, and optionally a CA certificate in ca.crt.'),
  secretKey: z
    .string()
    .max(253)
    .regex(/^\w[\w.-]*$/)
    .default('DATABASE_URL')
    .describe("The Secret's key that holds the connection string, such as postgresql://USER:PASSWORD@HOST/DATABASE."),
  host: z
    .string()
    .max(253)
    .regex(
      /^([A-Za-z0-9]([-A-Za-z0-9.]*[A-Za-z0-9])?|[0-9A-Fa-f:]+)$/,
      'use a host name or an IP address, without a port',
    )
    .optional()
    .describe(
      "In a cluster: the connection string's host, which the pod's NetworkPolicy then allows. Default: any public address.",
    ),
  port: z
    .int()
    .min(1)
    .max(65_535)
    .default(5432)
    .describe("In a cluster: the port that the pod's NetworkPolicy allows."),
  network: network.optional(),
};

const postgresSource = z.strictObject({
  ...postgresConnection,
  query: sqlText.describe('One SELECT statement in the PostgreSQL dialect. It runs in a read-only transaction.'),
});
export type PostgresSource = z.output<typeof postgresSource>;
export type PostgresConnection = Omit<PostgresSource, 'query'>;

const postgresIdentifier = z.string().min(1).max(63);

export const postgresTarget = withRules(
  z.strictObject({
    ...postgresConnection,
    schema: postgresIdentifier.optional().describe("The table's schema. Default: from the role's search_path."),
    table: postgresIdentifier.describe('The exact name of the table, which is created if it does not exist.'),
    mode: z
      .enum(['Replace', 'Upsert'])
      .describe(
        "Replace deletes the table's rows first. Upsert updates the rows whose key matches, and inserts the others.",
      ),
    keyColumns: z
      .array(columnName)
      .min(1)
      .max(32)
      .optional()
      .describe('The columns that identify a row. They become the primary key of a new table.'),
  }),
  {
    cel: "self.mode != 'Upsert' || has(self.keyColumns)",
    isSatisfied: ({ mode, keyColumns }) => mode !== 'Upsert' || keyColumns !== undefined,
    message: 'mode Upsert needs keyColumns',
  },
);
export type PostgresTarget = z.output<typeof postgresTarget>;

const source = withRules(
  z.strictObject({
    inline: z.array(freeFormObject).max(10_000).optional().describe('The rows, written in the manifest.'),
    configMap: z
      .strictObject({
        name: objectName.describe('The ConfigMap, in the same namespace.'),
        key: z.string().min(1).max(253).default('*').describe('A key or a glob over keys.'),
      })
      .optional()
      .describe('Files in a ConfigMap.'),
    url: httpURL.optional().describe('The URL of one file to download.'),
    s3: s3Location.optional().describe('Objects in a bucket.'),
    volume: volumeLocation.optional().describe('Files on a volume.'),
    postgres: postgresSource.optional().describe('The result of a query on a PostgreSQL server.'),
    stored: z
      .strictObject({ digest: digest.describe('The digest of the table version.') })
      .optional()
      .describe('A version that is already in the store. `apwa table push` and jobs write this.'),
  }),
  requireExactlyOne('inline', 'configMap', 'url', 's3', 'volume', 'postgres', 'stored'),
);
export type Source = z.output<typeof source>;

export const format = z.strictObject({
  type: z
    .enum(['csv', 'tsv', 'json', 'jsonl', 'parquet', 'xlsx', 'text', 'document'])
    .optional()
    .describe(
      "The file format. Default: inferred from the file's extension. A .zip, .gz or .zst file is decompressed.",
    ),
  entries: z
    .string()
    .min(1)
    .max(1024)
    .optional()
    .describe('ZIP: a glob over the paths in the archive, such as **/*.csv. Default: every file that is not hidden.'),
  sheet: z
    .string()
    .min(1)
    .max(255)
    .optional()
    .describe('Workbook: the name of the sheet to read. Default: the only visible sheet that is not empty.'),
  encoding: z
    .string()
    .max(32)
    .default('utf-8')
    .describe('The text encoding, such as windows-1252 or utf-16le. A byte order mark overrides it.'),
  invalidBytes: z
    .enum(['Error', 'Replace'])
    .default('Error')
    .describe('How to handle bytes that are invalid in the encoding. Replace substitutes U+FFFD.'),
  delimiter: z.string().length(1).optional().describe('CSV: the field delimiter. Default: detected from the header.'),
  skipLines: count
    .optional()
    .describe(
      'CSV and workbook: the number of lines to skip before the header. Default: a title followed by an empty line is skipped, and any other title is an error.',
    ),
  unitsRow: z
    .enum(['Skip', 'Keep'])
    .optional()
    .describe('CSV and workbook: whether to omit or load a first row that looks like units. Default: it is an error.'),
  totalsRow: z
    .enum(['Skip', 'Keep'])
    .optional()
    .describe('CSV and workbook: whether to omit or load a last row that looks like totals. Default: it is an error.'),
  quoting: z
    .enum(['Standard', 'None'])
    .optional()
    .describe(
      'CSV: Standard quotes cells as RFC 4180 does, and None reads every quote as text. ' +
        'Default: Standard, but a quoted cell that seems to contain other rows is an error.',
    ),
  raggedRows: z
    .enum(['Error', 'Pad'])
    .default('Error')
    .describe("CSV: how to handle a row whose cell count differs from the header's. Pad adds empty cells or columns."),
  recordsAt: z.array(columnName).max(16).optional().describe('JSON: the path of keys to the rows, such as [data].'),
  keyColumns: z
    .array(columnName)
    .max(16)
    .optional()
    .describe(
      'JSON: a column name for the keys at each level of objects that encloses the rows. Default for an object: [id].',
    ),
  split: z
    .enum(['file', 'page', 'paragraph'])
    .default('file')
    .describe('Text and documents: whether each file, page or paragraph becomes a row.'),
  ...documentFormatFields,
});
export type Format = z.output<typeof format>;

const declaredColumn = z.strictObject({
  name: columnName.describe('The name of a column in the source.'),
  type: z
    .enum(['string', 'integer', 'number', 'boolean', 'date', 'timestamp', 'json'])
    .describe('The type that its cells are converted to.'),
  pattern: z
    .string()
    .max(64)
    .optional()
    .describe('The format of dates or timestamps, such as %d/%m/%Y. Default: ISO 8601.'),
  decimalMark: z
    .enum(['.', ','])
    .optional()
    .describe('The decimal separator. When it is set, the other character is accepted as a thousands separator.'),
});
export type DeclaredColumn = z.output<typeof declaredColumn>;

export const dataTableSpec = withRules(
  z.strictObject({
    source: source.optional().describe('The source of the rows.'),
    format: format.prefault({}).describe("How to parse the source's files."),
    columns: z
      .array(declaredColumn)
      .max(1000)
      .optional()
      .describe('Declared column types. Undeclared CSV columns are text.'),
    network: network.optional(),
    derive: z
      .strictObject({
        from: z.array(objectName).min(1).max(32).describe('The DataTables that the query may read.'),
        sql: sqlText.describe('One SELECT statement in the DuckDB dialect.'),
      })
      .optional()
      .describe('Computes the table from other DataTables.'),
  }),
  requireExactlyOne('source', 'derive'),
);
export type DataTableSpec = z.output<typeof dataTableSpec>;

export const dataTableStatus = baseStatus.extend({
  digest: z.string().optional().describe('The digest of the current version.'),
  rows: count.optional().describe('The row count of the current version.'),
  columns: z.array(column).optional().describe('The first 100 columns of the current version.'),
  lineage: z
    .object({
      inputs: z
        .array(
          z.object({
            name: z.string().describe("The input DataTable's name."),
            digest: z.string().describe('The digest of the version that was read.'),
          }),
        )
        .optional()
        .describe('The table versions that the query read.'),
      job: z.string().optional().describe('The AgentJob that published the table.'),
      run: z.string().optional().describe('The id of the run that published the table.'),
    })
    .optional()
    .describe('The origin of the current version.'),
  omissions: omissions.optional().describe('The files and pages that the current version lacks.'),
  loaded: z.string().optional().describe('The id of the load that produced the current version.'),
  loading: z.string().optional().describe('The id of a load that has not succeeded yet.'),
  reloadRequested: z
    .string()
    .optional()
    .describe('The time at which a schedule last requested a reload of the source.'),
});
export type DataTableStatus = z.output<typeof dataTableStatus>;
