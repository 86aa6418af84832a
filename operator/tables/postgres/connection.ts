import type { ConnectionOptions } from 'node:tls';
import { Client, type ClientConfig, DatabaseError } from 'pg';
import { parse } from 'pg-connection-string';
import { ApwaError, ValidationError } from '../../api/errors.ts';
import { POSTGRES_CA_KEY, type PostgresConnection } from '../../api/v1alpha1/table.ts';
import { QUERY_TIMEOUT_MS } from '../limits.ts';
import type { SourceAccess } from '../sources.ts';

const CONNECT_TIMEOUT_MS = 30_000;
const KEEP_ALIVE_DELAY_MS = 30_000;
const LOCAL_HOST = /^(\/|localhost$|127(\.\d+){3}$|::1$)/;
const SSL_MODES = ['disable', 'allow', 'prefer', 'require', 'verify-ca', 'verify-full'];
const TLS_FAILURE = /CERT|SSL|TLS|SIGNATURE/;

// Values are read as text, so no setting of the server or the role may change their form.
const TRANSACTION_SETTINGS = Object.entries({
  DateStyle: 'ISO, MDY',
  IntervalStyle: 'iso_8601',
  TimeZone: 'UTC',
  bytea_output: 'hex',
  client_encoding: 'UTF8',
  extra_float_digits: 3,
  statement_timeout: QUERY_TIMEOUT_MS,
}).map(([name, value]) => `SET LOCAL ${name} = '${value}'`);

/** By SQLSTATE, or by its class. The server's own message can quote values, so it goes only in `detail`. */
const CAUSES: Record<string, string> = {
  '0A': 'the statement is not supported. A source is one SELECT that changes no data, and an upsert needs PostgreSQL 15',
  '21': 'two rows have keys that the table treats as equal',
  '22': 'a value does not fit its type',
  '23': 'a row violates a constraint of the table',
  '25006': 'the transaction is read-only',
  '28': 'authentication failed. Check the user, the password and sslmode in the connection string',
  '3D000': 'the database does not exist',
  '3F000': 'the schema does not exist',
  '42501': 'the role lacks a privilege',
  '42601': 'the SQL has a syntax error, or is not one SELECT statement',
  '42703': 'a column does not exist',
  '42P01': 'a table does not exist',
  '57014': `the statement was canceled or ran for over ${QUERY_TIMEOUT_MS / 60_000} minutes`,
};
const TRANSIENT_CLASSES = ['08', '40', '53', '55', '57', '58'];

/** As in libpq, `require` verifies the certificate only against a CA that the user supplies. No mode falls back to plaintext. */
function buildTlsOptions(sslMode: string, tls: ConnectionOptions): ConnectionOptions | false {
  if (sslMode === 'disable') return false;
  if (sslMode === 'verify-full') return { ...tls, rejectUnauthorized: true };
  return {
    ...tls,
    rejectUnauthorized: sslMode === 'verify-ca' || Boolean(tls.ca),
    checkServerIdentity: () => undefined,
  };
}

/** Every field is explicit, because the client would take a missing one from PG* variables or ~/.pgpass. */
async function readClientConfig(
  { secretName, secretKey }: PostgresConnection,
  access: SourceAccess,
): Promise<ClientConfig> {
  const createError = (cause: string): ValidationError =>
    new ValidationError('InvalidConnectionString', `The key ${secretKey} of Secret "${secretName}" ${cause}.`);
  const text = await access.readSecret(secretName, secretKey);
  if (!text)
    throw createError(
      `is missing. Add it or set secretKey. In a local run, use --secret ${secretName}/${secretKey}=VARIABLE`,
    );
  const url = URL.parse(text.trim());
  const formError = createError(
    'must have the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with special characters percent-encoded',
  );
  if (!url || !/^postgres(ql)?:$/.test(url.protocol) || url.hash) throw formError;
  const sslMode = url.searchParams.get('sslmode');
  if (sslMode !== null && !SSL_MODES.includes(sslMode))
    throw createError(`has an sslmode other than ${SSL_MODES.join(', ')}`);
  url.searchParams.delete('sslmode');
  if (url.searchParams.get('sslrootcert') === 'system') url.searchParams.delete('sslrootcert');
  let options: ReturnType<typeof parse>;
  try {
    options = parse(url.href);
  } catch (error) {
    if (!(error as NodeJS.ErrnoException).syscall) throw formError;
    throw createError(
      `names a certificate file that cannot be read. Put a CA certificate in the key ${POSTGRES_CA_KEY}`,
    );
  }
  const { user, password = '', port, database, ssl } = options;
  const host = options.host?.replace(/^\[|\]$/g, '');
  if (!host || !user) throw formError;
  const tlsFiles = (typeof ssl === 'object' ? ssl : {}) as ConnectionOptions;
  const ca = (await access.readSecret(secretName, POSTGRES_CA_KEY)) ?? tlsFiles.ca;
  return {
    host,
    port: Number(port) || 5432,
    user,
    password: () => password,
    database: database || user,
    options: options.options,
    // Node.js checks the certificate against `host`, which the client does not pass for an IP address.
    ssl: buildTlsOptions(sslMode ?? (LOCAL_HOST.test(host) && !ssl ? 'disable' : 'verify-full'), {
      ...tlsFiles,
      ca,
      host,
    }),
    enableChannelBinding: true,
    application_name: 'apwa',
    connectionTimeoutMillis: CONNECT_TIMEOUT_MS,
    keepAlive: true,
    keepAliveInitialDelayMillis: KEEP_ALIVE_DELAY_MS,
  };
}

function translateServerError({ code = '', message, detail, hint }: DatabaseError): ApwaError {
  const cause = CAUSES[code] ?? CAUSES[code.slice(0, 2)];
  const ErrorClass = TRANSIENT_CLASSES.includes(code.slice(0, 2)) ? ApwaError : ValidationError;
  return new ErrorClass(
    'DatabaseRejected',
    `PostgreSQL returned SQLSTATE ${code}${cause ? `: ${cause}` : ''}.`,
    [message, detail, hint].filter(Boolean).join('\n'),
  );
}

/** The message names the Secret and not the host, because a malformed connection string can put a password there. */
function translateConnectionError({ code, message }: NodeJS.ErrnoException, secretName: string): ApwaError {
  const subject = `The connection to the PostgreSQL server of Secret "${secretName}"`;
  if (!TLS_FAILURE.test(code ?? message))
    return new ApwaError(
      'Unreachable',
      `${subject} failed (${code ?? 'timed out or closed'}). Check its host and port.`,
      message,
    );
  return new ValidationError(
    'InvalidCertificate',
    `${subject} failed in the TLS handshake (${code ?? 'the server has no TLS'}). Put the server's CA certificate in the ` +
      `key ${POSTGRES_CA_KEY}, or add sslmode=require (unverified) or sslmode=disable (plaintext) to the connection string.`,
    message,
  );
}

/** Runs `operation` in one transaction. Only READ WRITE commits, and closing the connection rolls back otherwise. */
export async function withTransaction<T>(
  connection: PostgresConnection,
  access: SourceAccess,
  mode: 'READ ONLY' | 'READ WRITE',
  operation: (client: Client) => Promise<T>,
): Promise<T> {
  const client = new Client(await readClientConfig(connection, access));
  let connectionError: Error | undefined;
  client.on('error', (error) => (connectionError ??= error));
  try {
    await client.connect().catch((error: Error) => Promise.reject((connectionError = error)));
    await client.query([`BEGIN ${mode}`, ...TRANSACTION_SETTINGS].join('; '));
    const result = await operation(client);
    if (mode === 'READ WRITE') await client.query('COMMIT');
    return result;
  } catch (error) {
    const cause = error instanceof DatabaseError || error instanceof ApwaError ? error : (connectionError ?? error);
    if (cause instanceof DatabaseError) throw translateServerError(cause);
    throw cause === connectionError ? translateConnectionError(connectionError!, connection.secretName) : error;
  } finally {
    await client.end();
  }
}
