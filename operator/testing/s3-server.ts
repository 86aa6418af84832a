import { spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { type AddressInfo, createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { CreateBucketCommand, DeleteObjectCommand, PutObjectCommand, S3Client } from '@aws-sdk/client-s3';

export interface S3Server {
  endpoint: string;
  /** An empty bucket. */
  bucket: string;
  /** The keys of a Secret that opens it. */
  secret: { AWS_ACCESS_KEY_ID: string; AWS_SECRET_ACCESS_KEY: string };
  client: S3Client;
  close(): Promise<void>;
}

const PORT_FLAGS = ['s3', 'master', 'volume', 'filer'].flatMap((part) => [`-${part}.port`, `-${part}.port.grpc`]);
const START_TIMEOUT_MS = 45_000;
// For this long after it elects itself, SeaweedFS's master fails some of the writes that come together.
const WARM_UP_MS = 15_000;

async function findFreePorts(count: number, host: string): Promise<number[]> {
  const servers = Array.from({ length: count }, () => createServer().listen(0, host));
  await Promise.all(servers.map((server) => once(server, 'listening')));
  const ports = servers.map((server) => (server.address() as AddressInfo).port);
  await Promise.all(servers.map((server) => once(server.close(), 'close')));
  return ports;
}

/** A real SeaweedFS (`weed` on the PATH). Only its S3 port listens on `host`; the rest stays on loopback. */
export async function startS3(host: string = '127.0.0.1'): Promise<S3Server> {
  const directory = await mkdtemp(join(tmpdir(), 'apwa-s3-'));
  const [accessKey, secretKey, bucket] = ['apwa-test', randomUUID(), 'data'];
  const identity = {
    name: 'test',
    credentials: [{ accessKey, secretKey }],
    actions: ['Admin', 'Read', 'Write', 'List'],
  };
  await writeFile(join(directory, 's3.json'), JSON.stringify({ identities: [identity] }));
  const ports = await findFreePorts(PORT_FLAGS.length, host);
  const flags = [
    ...PORT_FLAGS.map((flag, index) => `${flag}=${ports[index]}`),
    ...'-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none'.split(' '),
    ...'-master.volumeSizeLimitMB=256 -volume.max=64 -volume.minFreeSpace=0 -filer.localSocket=filer.sock'.split(' '),
    ...`-s3 -s3.config=s3.json -s3.ip.bind=${host} -s3.port.iceberg=0 -s3.localSocket=s3.sock`.split(' '),
  ];
  // An empty environment keeps the user's AWS and proxy settings out of it.
  const weed = spawn('weed', ['server', ...flags], { cwd: directory, env: { PATH: process.env.PATH } });
  let log = '';
  weed.stdout.resume();
  weed.stderr.on('data', (bytes: Buffer) => (log = (log + bytes.toString()).slice(-2000)));
  await once(weed, 'spawn').catch((cause: unknown) => {
    throw new Error('SeaweedFS is needed: put `weed` on the PATH.', { cause });
  });
  const exited = once(weed, 'exit');

  const endpoint = `http://${host}:${ports[0]}`;
  const credentials = { accessKeyId: accessKey, secretAccessKey: secretKey };
  const client = new S3Client({
    endpoint,
    credentials,
    region: 'us-east-1',
    forcePathStyle: true,
    defaultsMode: 'legacy',
  });
  const close = async (): Promise<void> => {
    client.destroy();
    weed.kill('SIGKILL');
    await exited;
    await rm(directory, { recursive: true });
  };
  for (const deadline = Date.now() + START_TIMEOUT_MS; Date.now() < deadline && weed.exitCode === null;) {
    const probe = { Bucket: bucket, Key: 'ready' };
    await client.send(new CreateBucketCommand({ Bucket: bucket })).catch(() => setTimeout(100));
    if (!(await client.send(new PutObjectCommand({ ...probe, Body: 'x' })).then(Boolean, () => false))) continue;
    await setTimeout(WARM_UP_MS);
    await client.send(new DeleteObjectCommand(probe));
    return {
      endpoint,
      bucket,
      client,
      close,
      secret: { AWS_ACCESS_KEY_ID: accessKey, AWS_SECRET_ACCESS_KEY: secretKey },
    };
  }
  await close();
  throw new Error(`SeaweedFS did not start:\n${log}`);
}
