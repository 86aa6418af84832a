import { mkdir, readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Agent } from 'undici';
import { ApwaError, getPublicErrorInfo, ValidationError } from '../api/errors.ts';
import { MOUNTS, OPERATOR_SERVICE, type PodReport, TOKEN_HEADER } from '../api/internal/protocol.ts';
import type { DesiredSandboxes, SandboxStatusList } from '../api/internal/sandbox.ts';
import { log } from '../common/log.ts';
import { flushTraces } from '../llm/tracing.ts';
import { HttpStore, OperatorClient, type OperatorTransport } from '../store/http.ts';
import { assignmentKeys } from '../store/keys.ts';
import { readRecord } from '../store/record.ts';

// Longer than an operator takes to move to another node with its volume.
const RETRY_TIMEOUT_MS = 600_000;

/** The kubelet rotates the token, so it is read for every use. */
export function readToken(): Promise<string> {
  return readFile(join(MOUNTS.token, 'token'), 'utf8');
}

export async function readSecret(name: string, key: string): Promise<string | undefined> {
  try {
    return (await readFile(join(MOUNTS.secrets, name, key), 'utf8')).trim();
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === 'ENOENT') return undefined;
    throw error;
  }
}

export const ROOT_CERTIFICATE = process.env.APWA_CA_CERTIFICATE!;

// A new pod's allow rules can lag, and its first packets are then dropped.
const agent = new Agent({
  connect: { timeout: 1500, ca: ROOT_CERTIFICATE, servername: OPERATOR_SERVICE },
  headersTimeout: 120_000,
  bodyTimeout: 120_000,
});

const transport: OperatorTransport = async (method, path, body) => {
  const headers = { [TOKEN_HEADER]: await readToken() };
  const response = await agent.request({ origin: process.env.APWA_OPERATOR_URL, path, method, headers, body });
  return { status: response.statusCode, body: response.body };
};

export const operatorClient = new OperatorClient(transport, RETRY_TIMEOUT_MS);
export const store = new HttpStore(operatorClient);

export async function syncSandboxes(desired: DesiredSandboxes): Promise<SandboxStatusList> {
  return (await operatorClient.requestJson<SandboxStatusList>('POST', 'sandboxes', desired))!;
}

/** Empties the directory first, because the volume keeps a crashed container's files. */
export async function createScratchDirectory(): Promise<string> {
  const directory = join(MOUNTS.scratch, 'work');
  await rm(directory, { recursive: true, force: true });
  await mkdir(directory);
  return directory;
}

export async function readAssignment<T extends { version: 1 }>(): Promise<T> {
  const spec = await readRecord<T>(store, assignmentKeys.spec(process.env.APWA_FOLDER!));
  if (!spec)
    throw new ApwaError('AssignmentLost', "The store has no assignment under this pod's key prefix (APWA_FOLDER).");
  return spec;
}

export function buildErrorReport(error: unknown): PodReport {
  // An unexpected error's text can quote data. As `detail` it reaches only the store.
  const detail = error instanceof ApwaError ? error.detail : (error as Error).stack;
  return { problem: { ...getPublicErrorInfo(error), detail, invalid: error instanceof ValidationError } };
}

function logAndExit(error: unknown): never {
  const frames = (error as Error).stack?.split('\n').filter((line) => /^\s+at .*:\d+\)?$/.test(line));
  log.error({ ...getPublicErrorInfo(error), frames }, 'stopped');
  process.exit(1);
}

/** Runs a pod's role. Node's default crash report would print an error's text, and with it data, to the pod's log. */
export async function runPod(runRole: () => Promise<void>): Promise<never> {
  process.on('uncaughtException', logAndExit);
  await runRole().catch(logAndExit);
  await flushTraces();
  process.exit(0);
}
