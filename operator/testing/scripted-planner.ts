/** Tool calls for one reply: `calls(['list_tables', {}], ...)`. */
export const calls = (...list) => ({ toolCalls: list.map(([name, given]) => ({ name, arguments: given })) });

export const getPhase = ({ tools, messages }) =>
  tools ? 'explore' : messages[0].content.startsWith('You check') ? 'validate' : 'report';

/**
 * Answers for the model "boss". `rounds[i].turns` are its replies while it explores, and then it stops.
 * It reads its place from the request alone, so it gives the same reply to a request that is made again.
 */
export function createScriptedPlanner(rounds, worker = () => undefined) {
  return (request) => {
    if (request.model !== 'boss') return worker(request);
    const earlier = [...request.messages[1].content.matchAll(/^Round (\d+):/gm)].at(-1)?.[1] ?? 0;
    const { turns = [], blocked = '', problems = [] } = rounds[Math.min(earlier, rounds.length - 1)];
    const phase = getPhase(request);
    if (phase === 'report') return JSON.stringify({ done: 'Staged.', next: 'Run.', blocked });
    if (phase === 'validate') return JSON.stringify({ problems, approved: !problems.length });
    return turns[request.messages.filter(({ role }) => role === 'assistant').length] ?? 'That is all.';
  };
}

export const answerSchema = { type: 'object', required: ['answer'], properties: { answer: { type: 'string' } } };
export const SET_PLAN = ['set_plan', { pattern: 'data-parallel', partition: 'A row each.', stages: ['Answer.'] }];
export const STAGE = [
  'stage_dataset_subtask',
  { name: 'work', table: 'rows', prompt: '{{ text }}', output_schema: answerSchema },
];
export const PUBLISH = ['publish_output', { output: 'out', from: 'work', columns: ['id', 'answer'] }];
export const ONE_ROUND = { turns: [calls(SET_PLAN, STAGE, PUBLISH)] };
