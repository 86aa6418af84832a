import { setMaxListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { ApwaError } from '../../api/errors.ts';
import type { SandboxEndReason } from '../../api/internal/sandbox.ts';
import type { Reason } from '../../api/reasons.ts';
import type { CapabilitySpec, ToolSpec } from '../../api/v1alpha1/capability.ts';
import { type AgentFields, DEFAULT_ARTIFACT_BYTES } from '../../api/v1alpha1/template.ts';
import type { ValidationFailure } from '../output-validator.ts';
import { Bridge, type BridgeAddress, McpClient, type ToolResult } from './sandbox-client.ts';

export interface Sandbox extends BridgeAddress {
  capability: string;
}

/** Fresh sandboxes for one attempt at one subtask. */
export interface SandboxClaim {
  sandboxes: Sandbox[];
  /** Resolves if a sandbox ends before it is released. */
  ended: Promise<SandboxEndReason>;
  /** Deletes the sandboxes. */
  release(): void;
}

/** What a subtask with tools needs from outside its process. */
export interface SandboxHost {
  claim(capabilities: string[]): Promise<SandboxClaim>;
  /** Stores a record or an artifact under a key relative to the run's key prefix. */
  storeFile(key: string, data: Uint8Array | string): Promise<void>;
}

// Exceeds the time after which a sandbox's network isolation check fails, so that its failure is reported instead.
const START_TIMEOUT_MS = 120_000;
// How long a busy kubelet can take to report a container's termination reason.
const TERMINATION_STATUS_TIMEOUT_MS = 45_000;

const TERMINATION_ERRORS: Record<SandboxEndReason, [reason: Reason, message: string]> = {
  Lost: ['SandboxLost', "The sandbox was evicted repeatedly, or exceeded the Capability's deadline."],
  OutOfMemory: ['SandboxOutOfMemory', "The sandbox ran out of memory. Raise the Capability's resources.limits.memory."],
  OutOfDisk: ['SandboxOutOfDisk', "The sandbox filled its disk. Raise the Capability's ephemeral-storage limit."],
  Exited: ['SandboxExited', "The Capability's server exited."],
};

/** The sandbox failed, so another attempt needs a fresh one. */
export class SandboxFailure extends ApwaError {}

export const isSandboxLost = (error: unknown): boolean =>
  error instanceof SandboxFailure && error.reason === TERMINATION_ERRORS.Lost[0];

/** Tool calls and file transfers on the sandboxes of one attempt. A sandbox error is thrown as a SandboxFailure. */
export class SandboxSession {
  readonly #claim: SandboxClaim;
  readonly #timeoutMs: number;
  readonly #abortController = new AbortController();
  readonly #bridges = new Map<string, Bridge>();
  readonly #mcpClients = new Map<string, McpClient>();

  constructor(claim: SandboxClaim, timeoutMs: number) {
    this.#claim = claim;
    this.#timeoutMs = timeoutMs;
    const { signal } = this.#abortController;
    setMaxListeners(0, signal);
    for (const sandbox of claim.sandboxes) this.#bridges.set(sandbox.capability, new Bridge(sandbox, signal));
    void claim.ended.then((endReason) =>
      this.#abortController.abort(new SandboxFailure(...TERMINATION_ERRORS[endReason])),
    );
  }

  async #runWithTimeout<T>(operation: () => Promise<T>, timeoutMs: number, timeoutError: SandboxFailure): Promise<T> {
    const { signal } = this.#abortController;
    const timer = setTimeout(() => this.#abortController.abort(timeoutError), timeoutMs);
    try {
      signal.throwIfAborted();
      return await operation().finally(() => clearTimeout(timer));
    } catch (error) {
      clearTimeout(timer);
      if (error instanceof ApwaError) throw error;
      await sleep(TERMINATION_STATUS_TIMEOUT_MS, undefined, { signal }).catch(() => undefined);
      signal.throwIfAborted();
      const message =
        "MCP request to the Capability's server failed: connection closed, message over 16 MiB, or no MCP endpoint at spec.mcp.path.";
      throw new SandboxFailure('ServerFailed', message, String(error));
    }
  }

  #runToolRequest<T>(operation: () => Promise<T>): Promise<T> {
    const message = `A tool call exceeded the template's timeout of ${this.#timeoutMs / 1000} s.`;
    const timeoutError = new SandboxFailure('ToolTimeout', message);
    return this.#runWithTimeout(operation, this.#timeoutMs, timeoutError);
  }

  async open(
    getCapabilitySpec: (capability: string) => CapabilitySpec,
    inputs: [string, string][] = [],
  ): Promise<void> {
    const message = `The Capability's server did not respond within ${START_TIMEOUT_MS / 1000} s. Check its spec.mcp.`;
    const startClient = async ([name, bridge]: [string, Bridge]): Promise<void> => {
      for (const [path, content] of inputs) await bridge.writeFile(path, content);
      this.#mcpClients.set(
        name,
        await McpClient.connect(bridge, getCapabilitySpec(name).mcp, this.#abortController.signal),
      );
    };
    const timeoutError = new SandboxFailure('ServerNotAnswering', message);
    await this.#runWithTimeout(() => Promise.all([...this.#bridges].map(startClient)), START_TIMEOUT_MS, timeoutError);
  }

  listTools(capability: string, allowedNames?: string[]): Promise<ToolSpec[]> {
    return this.#runToolRequest(() => this.#mcpClients.get(capability)!.listTools(allowedNames));
  }

  callTool(capability: string, tool: string, args: Record<string, unknown>): Promise<ToolResult> {
    return this.#runToolRequest(() => this.#mcpClients.get(capability)!.callTool(tool, args));
  }

  /**
   * Reads each artifact from the first sandbox that has it. Messages omit the path, because the planner can choose it.
   */
  async collectArtifacts(files: AgentFields['files']): Promise<Map<string, Buffer> | ValidationFailure> {
    const artifacts = new Map<string, Buffer>();
    const maxBytes = files?.maxArtifactBytes ?? DEFAULT_ARTIFACT_BYTES;
    let remainingBytes = maxBytes;
    for (const { path, optional } of files?.artifacts ?? []) {
      for (const bridge of this.#bridges.values()) {
        const content = await this.#runToolRequest(() => bridge.readFile(path, remainingBytes));
        if (content === 'missing') continue;
        if (content === 'large') {
          const message = `The artifacts exceed ${maxBytes} bytes. Raise files.maxArtifactBytes.`;
          return { reason: 'ArtifactTooLarge', message, feedback: `With ${path}, the files exceed ${maxBytes} bytes.` };
        }
        artifacts.set(path, content);
        remainingBytes -= content.length;
        break;
      }
      if (!optional && !artifacts.has(path)) {
        const feedback = `The file /workspace/${path} does not exist. Write it first.`;
        return { reason: 'ArtifactMissing', message: 'A file in files.artifacts was not written.', feedback };
      }
    }
    return artifacts;
  }

  close(): void {
    this.#abortController.abort();
    this.#claim.release();
  }
}
