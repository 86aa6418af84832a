import { buildDefaultContent, extractPrompt, type Prompt } from './answer.ts';
import type { ChatRequest, PackPosition, Reply, SimOptions } from './options.ts';
import { parseRowOutput, unpackRequest } from './pack.ts';
import type { Replay } from './replay.ts';

/** Takes each row's reply from `respond`, else from the replay, else from the schema. */
export async function buildReply(
  request: ChatRequest,
  prompt: Prompt,
  respond: SimOptions['respond'],
  replay: Replay | undefined,
): Promise<Reply> {
  async function buildRowReply(row: ChatRequest, rowPrompt: Prompt, position?: PackPosition): Promise<Reply> {
    const reply =
      (await respond?.(row, position)) ??
      replay?.buildReply(row, rowPrompt.lastUser) ??
      buildDefaultContent(row, rowPrompt);
    return typeof reply === 'string' ? { content: reply } : reply;
  }

  const rows = unpackRequest(request, prompt.lastUser);
  if (!rows) return buildRowReply(request, prompt);
  const members = await Promise.all(
    rows.map(async ({ key, request: row }, index) => {
      const { content = '' } = await buildRowReply(row, extractPrompt(row), { index, rowCount: rows.length });
      return [key, parseRowOutput(request, row, content)];
    }),
  );
  return { content: JSON.stringify(Object.fromEntries(members)) };
}
