import { isSandboxLost, SandboxSession } from '../agents/tools/sandbox-session.ts';
import { ApwaError } from '../api/errors.ts';
import type { PodReport } from '../api/internal/protocol.ts';
import type { Inspection } from '../api/internal/sandbox.ts';
import type { ToolSpec } from '../api/v1alpha1/capability.ts';
import { SandboxPool } from '../engine/distributed/sandbox-pool.ts';
import { buildErrorReport, operatorClient, readAssignment, syncSandboxes } from './runtime.ts';

const LIST_TOOLS_TIMEOUT_MS = 60_000;
const MAX_DEFINITION_BYTES = 512 * 1024;

/** Retries if the sandbox is lost. After any other error the sandbox is kept, so that its log can be read. */
async function listTools({ name, spec }: Inspection, pool: SandboxPool): Promise<ToolSpec[]> {
  for (;;) {
    const session = new SandboxSession(await pool.claim([name]), LIST_TOOLS_TIMEOUT_MS);
    try {
      await session.open(() => spec);
      return await session.listTools(name, spec.tools);
    } catch (error) {
      if (!isSandboxLost(error)) throw error;
      session.close();
    }
  }
}

async function inspectCapability(inspection: Inspection, pool: SandboxPool): Promise<PodReport> {
  const { spec } = inspection;
  const tools = await listTools(inspection, pool);
  const missingTool = spec.tools?.find((name) => !tools.some((tool) => tool.name === name));
  if (missingTool)
    throw new ApwaError('ToolNotFound', `The MCP server has no tool "${missingTool}". Correct spec.tools.`);
  if (!tools.length) throw new ApwaError('NoTools', 'The MCP server lists no tools.');
  if (JSON.stringify(tools).length > MAX_DEFINITION_BYTES) {
    throw new ApwaError('TooManyTools', "The tools' definitions exceed 512 KiB. Select fewer with spec.tools.");
  }
  return { tools };
}

export async function runInspector(): Promise<void> {
  // The first process of a container ignores a signal that it has no handler for.
  process.once('SIGTERM', () => process.exit(1));
  const pool = new SandboxPool(syncSandboxes);
  const report = inspectCapability(await readAssignment<Inspection>(), pool).catch(buildErrorReport);
  await operatorClient.requestJson('POST', 'report', await Promise.race([report, pool.run()]));
}
