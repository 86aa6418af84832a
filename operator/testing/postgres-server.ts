import { execFile, spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { chown, mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { promisify } from 'node:util';
import { Client } from 'pg';
import type { TlsCredentials } from '../common/tls.ts';
import { findFreePort } from './ports.ts';

export interface PostgresServer {
  /** The connection string of the superuser, without an sslmode. */
  url: string;
  port: number;
  password: string;
  client: Client;
  close(): Promise<void>;
}

const START_TIMEOUT_MS = 60_000;
const NOBODY_ID = 65_534;

/** A real PostgreSQL server with password authentication. It offers TLS if it has `credentials`. */
export async function startPostgres(host: string = '127.0.0.1', credentials?: TlsCredentials): Promise<PostgresServer> {
  const runProgram = promisify(execFile);
  const binDirectory = (await runProgram(join(import.meta.dirname, '../../hack/postgres.sh'))).stdout.trim();
  const directory = await mkdtemp(join(tmpdir(), 'apwa-postgres-'));
  const password = randomUUID();
  const files = Object.entries({ password, ...credentials });
  for (const [name, content] of files) await writeFile(join(directory, name), content, { mode: 0o600 });
  // PostgreSQL must run as an unprivileged user.
  const owner = process.getuid!() === 0 ? { uid: NOBODY_ID, gid: NOBODY_ID } : undefined;
  if (owner) for (const [name] of [['.'], ...files]) await chown(join(directory, name!), owner.uid, owner.gid);
  const options = { ...owner, cwd: directory, env: {} };
  const initFlags = '-D data -U admin --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --no-locale --no-sync';
  await runProgram(join(binDirectory, 'initdb'), initFlags.split(' '), options);
  await writeFile(join(directory, 'data/pg_hba.conf'), 'host all all all scram-sha-256\n');

  const port = await findFreePort(host);
  const settings = {
    listen_addresses: host,
    port,
    unix_socket_directories: '',
    fsync: 'off',
    ...(credentials && { ssl: 'on', ssl_cert_file: '../cert', ssl_key_file: '../key' }),
  };
  const flags = Object.entries(settings).map(([name, value]) => `--${name}=${value}`);
  const server = spawn(join(binDirectory, 'postgres'), ['-D', 'data', ...flags], options);
  let log = '';
  server.stderr.on('data', (bytes: Buffer) => (log = (log + bytes.toString()).slice(-2000)));
  const exited = once(server, 'exit');
  const stopServer = async (): Promise<void> => {
    server.kill('SIGQUIT');
    await exited;
    await rm(directory, { recursive: true });
  };

  const url = `postgresql://admin:${password}@${host}:${port}/postgres`;
  for (const deadline = Date.now() + START_TIMEOUT_MS; Date.now() < deadline && server.exitCode === null;) {
    const client = new Client({ connectionString: url, ssl: false });
    if (
      await client.connect().then(
        () => true,
        () => false,
      )
    )
      return { url, port, password, client, close: () => client.end().then(stopServer) };
    await setTimeout(50);
  }
  await stopServer();
  throw new Error(`PostgreSQL did not start:\n${log}`);
}
