export const createNumberedRows = (count) =>
  Array.from({ length: count }, (_, i) => ({ id: `${i}`, text: `row <${i}>` }));
